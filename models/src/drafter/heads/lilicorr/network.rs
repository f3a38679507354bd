//! From a lattice's candidates to the vectors that its chain is scored by, and back.

use dflash_kernels::ops::{
    Add, AddSlotStates, CandidateFeatures, Chain, JoinAnchor, Lattice, SumCandidates, SumRows, TopK,
};
use dflash_kernels::{Dtype, Tensor};

use super::Lilicorr;
use super::layer::{Attention, Layer, Linear, Norm, PREFIX, Saved, zeros};
use crate::drafter::heads::HeadInput;
use crate::drafter::parameters::{Gradients, Init, MatrixId, ParameterTable, PlainId};
use crate::{Result, Shape};

/// The in and out heads as one product.
const FACTOR_HEADS: [&str; 2] = ["out_head", "in_head"];

pub(super) struct Network {
    pub(super) sizes: Lilicorr,
    /// Absent where it is as wide as the backbone.
    of_token: Option<Linear>,
    pub(super) of_slot: Linear,
    /// The weights and biases of the features' layer norm, and of their first linear layer.
    features: [PlainId; 4],
    of_features: Linear,
    /// By slot, and by rank.
    tables: [PlainId; 2],
    attention_biases: [PlainId; 2],
    layers: Vec<Layer>,
    output_norm: Norm,
    of_anchor: Linear,
    anchor_norm: Norm,
    factor_input: Linear,
    factor_heads: MatrixId,
    factor_biases: [PlainId; 2],
    start_head: Linear,
}

/// What the network reads besides the slots.
#[derive(Clone, Copy)]
pub(super) struct Candidates<'a> {
    pub(super) lattice: Lattice<'a>,
    pub(super) top: TopK<'a>,
    /// With the slots' logsumexps.
    pub(super) outcomes: &'a Tensor,
    /// For each block, the context of the token before its anchor. The backward pass replaces it by its gradient.
    pub(super) anchors: &'a Tensor,
    /// Set if a block may have no such token: each one's own number, or none.
    pub(super) with_anchors: Option<&'a Tensor>,
}

/// A forward pass's result, with what its backward pass needs.
pub(super) struct Forward {
    ids: Tensor,
    embedded: Tensor,
    features: Tensor,
    layers: Vec<Saved>,
    /// The candidates' states, and the anchors', before their norms and after.
    states: [Tensor; 2],
    anchors: [Tensor; 2],
    joined: Tensor,
    inner: [Tensor; 2],
    pub(super) starts: Tensor,
    pub(super) factors: Tensor,
}

/// Where a backward pass leaves the gradients of what the backbone gave.
#[derive(Clone, Copy)]
pub(super) struct InputGradients<'a> {
    /// That of `of_slot`'s output.
    pub(super) of_slots: &'a Tensor,
    pub(super) values: &'a Tensor,
    pub(super) logsumexps: &'a Tensor,
}

impl Network {
    pub(super) fn declare(table: &mut ParameterTable, sizes: Lilicorr, &Shape { hidden, eps, .. }: &Shape) -> Self {
        let Lilicorr { block_size, top_k, width, factor_width, heads, .. } = sizes;
        let count = CandidateFeatures::COUNT;
        Self {
            sizes,
            of_token: (width != hidden).then(|| Linear::declare(table, "token_proj", hidden, width)),
            of_slot: Linear::declare(table, "pass_hidden_proj", hidden, width),
            features: [
                table.norm(PREFIX, "feature_norm", count),
                zeros(table, "feature_norm.bias", vec![count]),
                table.plain(format!("{PREFIX}feature_mlp.up_proj.weight"), vec![width, count], Init::Normal),
                zeros(table, "feature_mlp.up_proj.bias", vec![width]),
            ],
            of_features: Linear::declare(table, "feature_mlp.down_proj", width, width),
            tables: [
                zeros(table, "slot_embedding", vec![1, 1, block_size - 1, 1, width]),
                zeros(table, "rank_embedding", vec![1, 1, 1, top_k, width]),
            ],
            attention_biases: [
                zeros(table, "relative_slot_bias", vec![heads, 2 * block_size - 1]),
                zeros(table, "same_slot_bias", vec![heads]),
            ],
            layers: (0..sizes.layers).map(|number| Layer::declare(table, number, sizes, eps)).collect(),
            output_norm: Norm::declare(table, "output_norm", width, eps),
            of_anchor: Linear::declare(table, "context_proj", hidden, width),
            anchor_norm: Norm::declare(table, "anchor_norm", width, eps),
            factor_input: Linear::declare(table, "factor_input_proj", 3 * width, width),
            factor_heads: table.linear(PREFIX, &FACTOR_HEADS.map(|name| (name, factor_width)), width, Init::Normal),
            factor_biases: FACTOR_HEADS.map(|name| zeros(table, &format!("{name}.bias"), vec![factor_width])),
            start_head: Linear::declare(table, "anchor_out_head", width, factor_width),
        }
    }

    fn features<'a>(
        &self,
        of: Candidates<'a>,
        outputs: [&'a Tensor; 2],
        input: HeadInput<'a>,
    ) -> CandidateFeatures<'a> {
        CandidateFeatures::new(of.lattice, of.top, of.outcomes, self.features.map(|id| &input.weights[id]), outputs)
    }

    /// The biases of the candidates' own terms, which cost less when they are added to the slots'.
    fn shared_biases(&self) -> impl Iterator<Item = PlainId> {
        self.of_token.into_iter().chain([self.of_features]).map(|linear| linear.bias)
    }

    pub(super) fn forward(&self, of: Candidates<'_>, input: HeadInput<'_>) -> Result<Forward> {
        let HeadInput { normed, embedding, weights, work } = input;
        let lattice = of.lattice;
        let ids = work.take_as(lattice.candidates(), 1, Dtype::U32)?;
        let features = work.take(ids.rows(), self.sizes.width)?;
        work.run(self.features(of, [&ids, &features], input))?;
        let embedded = work.gather(embedding, &ids)?;
        let mut x = embedded.clone();
        if let Some(linear) = self.of_token {
            x = work.take_like(&features)?;
            work.linear(&embedded, &weights[linear.weight], None, &x)?;
        }
        work.linear(&features, &weights[self.of_features.weight], Some(&x), &x)?;
        work.scope(|| {
            let of_slots = &self.of_slot.forward(normed, None, input)?;
            self.shared_biases().try_for_each(|bias| work.run(Add { x: &weights[bias], out: of_slots }))?;
            let by_slot = &weights[self.tables[0]].slice_rows(0..lattice.slots());
            work.run(AddSlotStates::new(lattice, of_slots, [by_slot, &weights[self.tables[1]]], &x))
        })?;

        let mut layers = Vec::new();
        for layer in &self.layers {
            let (out, saved) = layer.forward(x, Attention { lattice, biases: self.attention_biases }, input)?;
            layers.push(saved);
            x = out;
        }
        let states = [x.clone(), self.output_norm.forward(&x, input)?];
        let anchors = work.gather(&self.of_anchor.forward(of.anchors, None, input)?, of.with_anchors)?;
        let anchors = [anchors.clone(), self.anchor_norm.forward(&anchors, input)?];
        let joined = work.take(x.rows(), 3 * x.cols())?;
        work.run(JoinAnchor::new(&states[1], &anchors[1], &joined))?;
        let inner = self.factor_input.with_silu(&joined, input)?;
        let factors = work.take(x.rows(), 2 * self.sizes.factor_width)?;
        work.linear(&inner[1], &weights[self.factor_heads], None, &factors)?;
        for (bias, out) in self.factor_biases.into_iter().zip(&factors.split([self.sizes.factor_width; 2])) {
            work.run(Add { x: &weights[bias], out })?;
        }
        let starts = self.start_head.forward(&anchors[1], None, input)?;
        Ok(Forward { ids, embedded, features, layers, states, anchors, joined, inner, starts, factors })
    }

    pub(super) fn chain<'a>(&self, of: Candidates<'a>, forward: &'a Forward) -> Chain<'a> {
        let Lilicorr { logit_scale, vector_eps, .. } = self.sizes;
        Chain::new(
            of.lattice,
            of.top.tokens,
            [&forward.starts, &forward.factors],
            logit_scale as f32,
            vector_eps as f32,
        )
    }

    /// Adds to the gradients, given those of the starts and of the factors. It uses the forward pass's tensors up.
    pub(super) fn backward(
        &self,
        of: Candidates<'_>,
        forward: &Forward,
        [d_starts, d_factors]: [&Tensor; 2],
        d_inputs: InputGradients<'_>,
        input: HeadInput<'_>,
        gradients: &Gradients,
    ) -> Result<()> {
        let HeadInput { weights, work, .. } = input;
        let Forward { ids, embedded, features, states, anchors, joined, inner, .. } = forward;
        let lattice = of.lattice;
        for (bias, d_out) in self.factor_biases.into_iter().zip(&d_factors.split([self.sizes.factor_width; 2])) {
            work.run(SumRows::new(d_out, 1, &gradients[bias]))?;
        }
        work.linear_backward(
            d_factors,
            &inner[1],
            weights.with_gradient(self.factor_heads, gradients),
            None,
            &inner[1],
        )?;
        self.factor_input.silu_backward(inner, joined, input, gradients)?;
        let d_anchors = &work.take_like(&anchors[1])?;
        self.start_head.backward([d_starts, &anchors[1], d_anchors], None, input, gradients)?;
        let d_states = &inner[0];
        work.run(JoinAnchor::new(&states[1], &anchors[1], joined).backward(d_states, d_anchors))?;
        self.anchor_norm.backward([d_anchors, &anchors[0], &anchors[1]], false, input, gradients)?;
        let d_projected = &work.gather(&anchors[1], of.with_anchors)?;
        self.of_anchor.backward([d_projected, of.anchors, of.anchors], None, input, gradients)?;

        let d_x = &states[1];
        self.output_norm.backward([d_states, &states[0], d_x], false, input, gradients)?;
        for (layer, saved) in self.layers.iter().zip(&forward.layers).rev() {
            layer.backward(saved, d_x, Attention { lattice, biases: self.attention_biases }, input, gradients)?;
        }

        work.run(SumRows::new(d_x, lattice.ranks(), &gradients[self.tables[0]].slice_rows(0..lattice.slots())))?;
        work.run(SumRows::new(d_x, 1, &gradients[self.tables[1]]))?;
        work.run(SumCandidates::new(lattice, d_x, d_inputs.of_slots))?;
        self.shared_biases().try_for_each(|bias| work.run(SumRows::new(d_inputs.of_slots, 1, &gradients[bias])))?;
        if let Some(Linear { weight, .. }) = self.of_token {
            work.weight_gradient(d_x, embedded, &weights[weight], &gradients[weight])?;
        }
        work.linear_backward(d_x, features, weights.with_gradient(self.of_features.weight, gradients), None, features)?;
        let d_parameters = self.features.map(|id| &gradients[id]);
        work.run(self.features(of, [ids, features], input).backward(d_parameters, d_inputs.values, d_inputs.logsumexps))
    }
}
