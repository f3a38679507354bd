//! A mixture of experts: a router, gated MLPs of which each token takes a few, and perhaps one that all take.

use dflash_kernels::ops::{Activation, Add, Combine, ExpertMatmul, Factor, Matmul, Quantised, Route, Router, Routing};
use dflash_kernels::{Dtype, Tensor};

use super::{Batch, LayerCache, MlpSpec, Norm, NormSpec, Sublayer};
use crate::Result;
use crate::weights::{Frozen, Loader, Part};
use crate::workspace::{Input, Workspace};

/// A router's rule and the names of its tensors. It is never quantised.
#[derive(Clone, Debug)]
pub(crate) struct RouterSpec {
    pub(crate) rule: Router,
    pub(crate) weight: String,
    /// Added to the logits.
    pub(crate) bias: Option<String>,
    /// Added to the scores, for the choice alone.
    pub(crate) choice_bias: Option<String>,
    pub(crate) expert_scales: Option<String>,
    /// A norm of the residual stream that it reads in place of the experts' input, and a factor for the logits.
    pub(crate) own_norm: Option<(NormSpec, f32)>,
}

/// How a checkpoint holds the experts' matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ExpertLayout {
    /// As the stacks `gate_up_proj` and `down_proj`, or for each expert under these names of its gate, up and down.
    Plain([&'static str; 3]),
    /// As those stacks with biases, the gate's outputs and up's alternating. Unless quantised they are transposed.
    Interleaved,
}

#[derive(Clone, Debug)]
pub(crate) struct ExpertsSpec {
    pub(crate) router: RouterSpec,
    /// What stands before the names of the experts' tensors.
    pub(crate) prefix: String,
    pub(crate) layout: ExpertLayout,
    pub(crate) hidden: usize,
    /// That of one expert.
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    pub(crate) shared: Option<MlpSpec>,
    /// The name of a weight whose output's sigmoid multiplies the shared expert's.
    pub(crate) shared_gate: Option<String>,
}

struct Experts {
    spec: ExpertsSpec,
    /// The router's rows, then the shared expert's gate.
    router: Tensor,
    router_norm: Option<Norm>,
    router_bias: Option<Tensor>,
    choice_bias: Option<Tensor>,
    expert_scales: Option<Tensor>,
    /// All experts' weights, and their biases.
    gate_up: (Frozen, Option<Tensor>),
    down: (Frozen, Option<Tensor>),
    shared: Option<Box<dyn Sublayer>>,
}

impl ExpertsSpec {
    pub(super) fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Sublayer>> {
        let RouterSpec { rule, weight, bias, choice_bias, expert_scales, own_norm } = &self.router;
        let gate = self.shared_gate.iter().map(|name| Part::whole(name, 1));
        let parts: Vec<_> = [Part::whole(weight, rule.experts)].into_iter().chain(gate).collect();
        let vector =
            |name: &Option<String>| name.as_ref().map(|name| loader.vector(name, rule.experts, 0.0)).transpose();
        Ok(Box::new(Experts {
            spec: self.clone(),
            router: loader.unquantised(&parts, ((rule.experts + parts.len() - 1).next_multiple_of(16), self.hidden))?,
            router_norm: own_norm.as_ref().map(|(norm, _)| norm.load(loader)).transpose()?,
            router_bias: vector(bias)?,
            choice_bias: vector(choice_bias)?,
            expert_scales: vector(expert_scales)?,
            gate_up: self.load_stack(true, loader)?,
            down: self.load_stack(false, loader)?,
            shared: self.shared.as_ref().map(|shared| shared.load(loader)).transpose()?,
        }))
    }

    fn load_stack(&self, is_gate_up: bool, loader: &Loader<'_>) -> Result<(Frozen, Option<Tensor>)> {
        let Self { prefix, layout, hidden, width, .. } = self;
        let count = self.router.rule.experts;
        let name = format!("{prefix}{}_proj", if is_gate_up { "gate_up" } else { "down" });
        let (height, cols) = if is_gate_up { (2 * width, *hidden) } else { (*hidden, *width) };
        let weights = loader.stack(&name, count, (height, cols), &|expert, has| {
            let stacked = Part::whole(&name, height).stacked(expert, count);
            let own = |module: &str, height| Part::whole(format!("{prefix}{expert}.{module}.weight"), height);
            match layout {
                ExpertLayout::Plain(_) if has(&name) => vec![stacked],
                ExpertLayout::Plain([gate, up, _]) if is_gate_up => vec![own(gate, *width), own(up, *width)],
                ExpertLayout::Plain([.., down]) => vec![own(down, height)],
                ExpertLayout::Interleaved if is_gate_up => stacked.transposed(has(&name)).deinterleaved().into(),
                ExpertLayout::Interleaved => vec![stacked.transposed(has(&name))],
            }
        })?;
        let deinterleave = |all: &mut [f32]| {
            for values in all.chunks_mut(height).filter(|_| is_gate_up) {
                let halves: Vec<_> = (0..height).map(|at| values[at % width * 2 + at / width]).collect();
                values.copy_from_slice(&halves);
            }
        };
        let bias = || loader.biases(&[(format!("{name}_bias"), vec![count, height])], deinterleave);
        Ok((weights, matches!(layout, ExpertLayout::Interleaved).then(bias).transpose()?))
    }
}

fn factor<'a>(x: &'a Tensor, quantised: Option<&'a Quantised>) -> Factor<'a> {
    quantised.map_or(x.into(), Factor::from)
}

impl Experts {
    /// The routing of an input that has been computed, and the shared expert's gate.
    fn route(&self, input: Input<'_>, work: Workspace<'_>) -> Result<(Routing, Option<Tensor>)> {
        let RouterSpec { rule, own_norm, .. } = &self.spec.router;
        let mut x = input.tensor().clone();
        if let (Some(norm), Input::RmsNorm(first)) = (&self.router_norm, input) {
            x = work.take_like(&x)?;
            work.run(norm.op(first.x, &x))?;
        }
        let all = &work.take_as(x.rows(), self.router.rows(), Dtype::F32)?;
        work.run(Matmul::unrounded(&x, &self.router, all).scaled(own_norm.as_ref().map_or(1.0, |own| own.1)))?;
        let logits = &all.slice_cols(0..rule.experts);
        self.router_bias.iter().try_for_each(|bias| work.run(Add { x: bias, out: logits }))?;
        let routing = Routing::room(work.arena, x.rows(), rule.experts, rule.top_k)?;
        work.run(Route::new(*rule, logits, &routing).adjusted(self.choice_bias.as_ref(), self.expert_scales.as_ref()))?;
        Ok((routing, self.spec.shared_gate.as_ref().map(|_| all.slice_cols(rule.experts..rule.experts + 1))))
    }
}

impl Sublayer for Experts {
    fn forward(
        &self,
        input: Input<'_>,
        residual: Option<&Tensor>,
        out: &Tensor,
        _: Option<&LayerCache>,
        batch: &Batch<'_>,
    ) -> Result<()> {
        let Self { spec, gate_up: (gate_up, first_bias), down: (down, second_bias), .. } = self;
        let work = batch.work;
        let x = input.tensor();
        let quantised = work.compute_for(input, gate_up.precision())?;
        let (routing, gate) = &self.route(input, work)?;
        let shared = self.shared.as_ref().map(|mlp| {
            let result = work.take_like(x)?;
            work.scope(|| mlp.forward(Input::computed(x, quantised.as_ref()), None, &result, None, batch))
                .map(|()| result)
        });
        let shared = shared.transpose()?;

        let inner = &work.take(routing.slot_count(), spec.width)?;
        gate_up.with_matrix(Some(routing), work, |weights| {
            let product =
                ExpertMatmul::gate_up(factor(x, quantised.as_ref()), weights.factor(), spec.activation, routing, inner);
            work.run(product.biased(first_bias.as_ref()))
        })?;
        let quantised = work.compute_for(Input::Ready(inner), down.precision())?;
        let each = &work.take(routing.slot_count(), spec.hidden)?;
        down.with_matrix(Some(routing), work, |weights| {
            let product = ExpertMatmul::down(factor(inner, quantised.as_ref()), weights.factor(), routing, each);
            work.run(product.biased(second_bias.as_ref()))
        })?;
        work.run(Combine::new(each, routing, residual, out).sharing(shared.as_ref(), gate.as_ref()))
    }
}
