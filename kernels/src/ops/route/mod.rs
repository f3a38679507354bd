//! The router of a mixture of experts: from its logits to the tokens sorted by expert, with no token dropped.

mod routing;

pub use routing::Routing;
pub(super) use routing::{TILE, tiles_of};

use super::Fill;
use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, PRECISE, Suite};
use crate::{Dtype, Error, Op, Operands, Result, Stream, Tensor, cpu};

const MOST_EXPERTS: usize = 1024;
/// A token's choices, and the groups, have a lane of a warp each.
const LANES: usize = 32;

/// How a token's experts and their weights follow from its logits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Router {
    /// The number of experts.
    pub experts: usize,
    /// How many a token takes. Of equal scores the first expert's wins.
    pub top_k: usize,
    /// Whether the scores are sigmoids of the logits, and not their softmax.
    pub sigmoid: bool,
    /// Whether a token's weights are divided by their sum.
    pub normalises: bool,
    /// What multiplies them after that.
    pub scale: f32,
    /// The experts form this many groups, each rated by the sum of its best two scores.
    pub groups: usize,
    /// A token chooses within this many of the best groups.
    pub kept_groups: usize,
}

impl Router {
    /// The `top_k` of the softmax, divided by their sum.
    pub fn softmax(experts: usize, top_k: usize) -> Self {
        Self { experts, top_k, sigmoid: false, normalises: true, scale: 1.0, groups: 1, kept_groups: 1 }
    }

    /// Refuses sizes that do not fit together, or pass the kernels' limits.
    pub fn check(&self) -> Result<()> {
        let Self { experts, top_k, groups, kept_groups, .. } = *self;
        let fault = if experts > MOST_EXPERTS || top_k.max(groups) > LANES {
            format!("the limits are {MOST_EXPERTS} experts, {LANES} for a token and {LANES} groups")
        } else if !(1..=groups).contains(&kept_groups) || experts % groups != 0 || (groups > 1 && experts == groups) {
            format!("they do not form {groups} equal groups of two or more, of which {kept_groups} are kept")
        } else if !(1..=experts / groups * kept_groups).contains(&top_k) {
            "it has too few to choose from".into()
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(format!("a token cannot take {top_k} of {experts} experts: {fault}")))
    }

    fn module(&self) -> Module {
        Module::new("route", include_str!("route.cu"))
            .define("EXPERTS", self.experts)
            .define("TOP_K", self.top_k)
            .define("SIGMOID", self.sigmoid.into())
            .define("GROUPS", self.groups)
            .define("KEPT_GROUPS", self.kept_groups)
            .define("TILE", TILE)
    }

    fn score(&self, logit: f32) -> f32 {
        if self.sigmoid { cpu::sigmoid(logit) } else { logit }
    }

    fn choose(&self, merits: &[f32]) -> Vec<usize> {
        let best = |mut among: Vec<usize>, by: &[f32], count| {
            among.sort_by(|&a, &b| by[b].total_cmp(&by[a]));
            among.truncate(count);
            among
        };
        let size = self.experts / self.groups;
        let rating = |group: &[f32]| best((0..size).collect(), group, 2).into_iter().map(|at| group[at]).sum();
        let ratings: Vec<f32> = merits.chunks(size).map(rating).collect();
        let kept = best((0..self.groups).collect(), &ratings, self.kept_groups);
        best((0..self.experts).filter(|expert| kept.contains(&(expert / size))).collect(), merits, self.top_k)
    }
}

/// Chooses and sorts on the device, so that the host never waits. A token's choice depends on its own logits alone.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Route<'a> {
    /// The rule.
    pub router: Router,
    /// f32, a column per expert.
    pub logits: &'a Tensor,
    /// One f32 row that is added to sigmoid scores for the choice, and not for the weights.
    pub bias: Option<&'a Tensor>,
    /// One f32 row that multiplies each expert's weight.
    pub expert_scales: Option<&'a Tensor>,
    /// The result.
    pub out: &'a Routing,
}

impl<'a> Route<'a> {
    /// With no bias and no scale per expert.
    pub fn new(router: Router, logits: &'a Tensor, out: &'a Routing) -> Self {
        Self { router, logits, bias: None, expert_scales: None, out }
    }

    /// Sets those two.
    pub fn adjusted(self, bias: Option<&'a Tensor>, expert_scales: Option<&'a Tensor>) -> Self {
        Self { bias, expert_scales, ..self }
    }

    fn weigh(&self, token: usize, weights: &mut [f32]) {
        let Self { router, logits, expert_scales, out, .. } = *self;
        let mut scores: Vec<_> = logits.row(token).iter().map(|&logit| router.score(logit)).collect();
        let top = cpu::max(&scores);
        let all = if router.sigmoid { 1.0 } else { cpu::exp_shifted(&mut scores, top) };
        let chosen = out.chosen.row::<u32>(token).iter().map(|&expert| expert as usize);
        let total = if router.normalises { chosen.clone().map(|at| scores[at]).sum::<f32>() + 1e-20 } else { all };
        for (weight, expert) in weights.iter_mut().zip(chosen) {
            *weight = scores[expert] / total * router.scale * expert_scales.map_or(1.0, |all| all.row(0)[expert]);
        }
    }
}

impl Op for Route<'_> {
    fn validate(&self, _: Dtype) -> Result<()> {
        let Self { router, logits, bias, expert_scales, out } = *self;
        router.check()?;
        logits.expect("the router's logits", logits.rows(), router.experts, Dtype::F32)?;
        out.chosen.expect("the chosen experts", logits.rows(), router.top_k, Dtype::U32)?;
        let mut rows = [Some(&out.counts), bias, expert_scales].into_iter().flatten();
        rows.try_for_each(|row| row.expect("a value for each expert", 1, router.experts, Dtype::F32))
    }

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().read("logits", self.logits).read("bias", self.bias);
        self.out.written(inputs.read("expert_scales", self.expert_scales))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { router, logits, bias, out, .. } = *self;
        stream.threads(|| {
            cpu::for_rows_of(&out.chosen, router.experts, |token, chosen: &mut [u32]| {
                let mut merits: Vec<_> = logits.row(token).iter().map(|&logit| router.score(logit)).collect();
                bias.iter().for_each(|bias| cpu::add_scaled(&mut merits, 1.0, bias.row(0)));
                chosen.iter_mut().zip(router.choose(&merits)).for_each(|(to, expert)| *to = expert as u32);
            });
            cpu::for_rows_of(&out.weights, router.experts, |token, weights| self.weigh(token, weights));
            out.sort();
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { router, logits, bias, expert_scales, out } = *self;
        let Routing { chosen, weights, slots, tokens, counts, tiles } = out;
        let module = &router.module();
        let rows = logits.rows();
        let normalises = usize::from(router.normalises);
        let choose: [&dyn Argument; _] =
            [logits, &bias, &expert_scales, &rows, &normalises, &router.scale, chosen, weights, slots, counts];
        let place: [&dyn Argument; _] = [chosen, counts, &rows, &tiles.rows(), slots, tokens, tiles];
        // The kernels count in integers, whose zero has the same bits.
        stream.run(Fill::constant(counts, 0.0))?;
        // SAFETY: the shapes were validated, and there is room for the most tiles that any choice makes.
        unsafe {
            stream.launch(module, "choose", Grid::line(rows.div_ceil(32), 1024), &choose)?;
            stream.launch(module, "place", super::spread(tokens.rows()), &place)
        }
    }
}

/// The slots are checked through the products that take them.
fn case(tokens: usize, router: Router) -> Case {
    let Router { experts, top_k, sigmoid, .. } = router;
    let name = format!("route {tokens} x {top_k} of {experts} experts{}", if sigmoid { ", sigmoid" } else { "" });
    Case::new(name, PRECISE, move |harness| {
        let logits = &harness.random_as(tokens, experts, Dtype::F32, 1.0)?;
        let bias = sigmoid.then(|| harness.random_as(1, experts, Dtype::F32, 0.1)).transpose()?;
        let scales = (experts == 128).then(|| harness.random_as(1, experts, Dtype::F32, 1.0)).transpose()?;
        let out = &Routing::room(&harness.arena, tokens, experts, top_k)?;
        harness.measure(Route::new(router, logits, out).adjusted(bias.as_ref(), scales.as_ref()))?;
        Ok(vec![harness.as_floats(&out.chosen)?, out.weights.clone(), harness.as_floats(&out.tiles)?])
    })
}

pub(super) fn suite() -> Suite {
    let grouped = Router { sigmoid: true, scale: 2.5, groups: 8, kept_groups: 4, ..Router::softmax(256, 8) };
    Suite {
        checks: vec![
            case(2500, Router::softmax(128, 8)),
            case(1, Router::softmax(512, 10)),
            case(333, Router { normalises: false, ..Router::softmax(5, 5) }),
            case(77, grouped),
            case(40, Router { sigmoid: true, normalises: false, ..Router::softmax(72, 3) }),
        ],
        benches: vec![case(4096, Router::softmax(128, 8)), case(4096, grouped)],
        modules: vec![Router::softmax(128, 8).module(), grouped.module()],
    }
}
