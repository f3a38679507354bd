//! A drafter on a device, and its whole training pass: context, layers and loss, and back again.

use std::borrow::Cow;

use dflash_kernels::ops::{Convert, NO_ROW};
use dflash_kernels::{Arena, Dtype, Stream, Tensor};

use super::backbone::{Counted, Distinct, PackedContext, Slots};
use super::heads::{HeadInput, HeadPass};
use super::losses::{Sampler, Scoring, Teacher};
use super::parameters::{Gradients, Role, Weights};
use super::spec::Structure;
use super::trainer::TOTALS_ROOM;
use super::{DrafterSpec, Objective, Pass, Start, StateLayout, TokenLoss, zero_init};
use crate::layers::LogitsSpec;
use crate::layers::{Frequencies, RopeSpec};
use crate::model::TargetModel;
use crate::weights::Matrix;
use crate::workspace::Workspace;
use crate::{Error, Precision, Result};

/// A drafter on a device, with the target's frozen embedding and LM head.
pub struct Drafter {
    pub(super) spec: DrafterSpec,
    pub(super) structure: Structure,
    /// All weights in f32, as one row. Where the trainer has the master weights, they only pass through it.
    pub(super) master: Tensor,
    /// Set in that case, with a row that has room for the trainer's totals and then `master`.
    pub(super) apart: Option<(StateLayout, Tensor)>,
    /// The same in bf16, where the products take that.
    pub(super) bf16: Option<Tensor>,
    pub(super) weights: Weights,
    /// Each weight that has memory of its own, with the part of `master` that it is made from.
    pub(super) copies: Vec<(Matrix, Tensor)>,
    pub(super) embedding: Tensor,
    pub(super) lm_head: Matrix,
    /// The target's, for the teacher logits.
    target_logits: LogitsSpec,
    pub(super) frequencies: Frequencies,
    /// Set where it takes the place of the objective's.
    loss: Option<TokenLoss>,
    /// The size of its shortlists, if it learns from any.
    pub(super) shortlist: Option<usize>,
    /// As in [`Training`].
    pub(super) average: f32,
}

/// How a drafter that is loaded will be trained.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Training {
    /// That of its products.
    pub precision: Precision,
    /// Where the master weights and moments lie.
    pub layout: StateLayout,
    /// Set for a sampled softmax over so many tokens, 2 or more. The LM head then stays unrounded.
    pub shortlist: Option<usize>,
    /// Above 0, the trainer exports a moving average of the weights, whose mean age is about this share of its updates.
    pub average: f32,
    /// Whether the layers' output projections start at zero, and the final norm small. Only with [`Start::Random`].
    pub zero_init: bool,
}

impl Training {
    /// With the whole state on the device, and the exact softmax.
    pub fn new(precision: Precision) -> Self {
        Self { precision, layout: StateLayout::WHOLE, shortlist: None, average: 0.0, zero_init: false }
    }
}

/// A pass on the device, up to its first layer.
struct Uploaded {
    context: PackedContext,
    distinct: Distinct,
    counted: Counted,
    places: Tensor,
    /// The slots' embeddings.
    x: Tensor,
}

impl Uploaded {
    fn for_head<'a>(&'a self, pass: &'a Pass) -> HeadPass<'a> {
        HeadPass { pass, context: self.context.normed(), d_context: None, gradients: None }
    }
}

/// What a pass is scored by.
#[derive(Clone, Copy)]
pub(super) struct Goal {
    pub(super) objective: Objective,
    pub(super) sampler: Option<Sampler>,
}

/// Where a pass adds its gradients and metrics.
pub(super) struct Sinks<'a> {
    pub(super) gradients: &'a Gradients,
    pub(super) totals: &'a Tensor,
    /// Called with each layer's number, from the last, when its gradients have all that this pass adds.
    pub(super) layer_done: &'a mut dyn FnMut(usize) -> Result<()>,
}

impl Drafter {
    /// Allocates the weights and gives them their first values.
    pub fn load(
        spec: &DrafterSpec,
        start: &Start,
        target: &TargetModel,
        precision: Precision,
        stream: &Stream,
    ) -> Result<Self> {
        Self::load_to_train(spec, start, target, Training::new(precision), stream)
    }

    /// The same for a [`Trainer`](super::Trainer).
    pub fn load_to_train(
        spec: &DrafterSpec,
        start: &Start,
        target: &TargetModel,
        Training { precision, layout, shortlist, average, zero_init }: Training,
        stream: &Stream,
    ) -> Result<Self> {
        let shortlist = shortlist.filter(|&size| size < spec.shape.vocabulary);
        if shortlist.is_some() && !spec.architecture().takes_shortlist() {
            return Err(Error::Settings(format!(
                "the head of {} learns from the logits of the whole vocabulary; leave shortlist out",
                spec.architecture().name()
            )));
        }
        let lm_head = target.lm_head(shortlist.map_or(precision, |_| Precision::Native), true, stream)?;
        let embedding = target.embedding(&target.weights.loader(Precision::Native, stream))?;
        let structure = spec.structure();
        let table = &structure.table;
        let is_apart = layout != StateLayout::WHOLE;
        let row = stream.alloc(1, TOTALS_ROOM + table.length(), Dtype::F32)?;
        let master = row.slice_cols(TOTALS_ROOM..row.cols());
        start.fill(spec, target, &master, stream)?;
        if zero_init && matches!(start, Start::Random(_)) {
            zero_init::arrange(spec, target, &master, stream)?;
        }
        let takes_bf16 = stream.dtype() == Dtype::Bf16 && precision == Precision::Native && !is_apart;
        let bf16 = takes_bf16.then(|| stream.alloc(1, master.cols(), Dtype::Bf16)).transpose()?;

        let plain = if is_apart { table.views(&master).with_own_plain(stream)? } else { table.views(&master) };
        let mut roles = table.roles().into_iter();
        // A matrix in the device's own type is a view of a flat row of that type, if there is one.
        let has_row = !is_apart && (takes_bf16 || stream.dtype() == Dtype::F32);
        let weights = table.views(bf16.as_ref().unwrap_or(&master)).into_weights(plain, |weight| {
            let own = || stream.alloc(1, weight.count(), stream.dtype());
            match (precision, roles.next()) {
                (Precision::Fp8, Some(Role::Matrix)) => Matrix::fp8_like(&weight, stream),
                _ if has_row => Ok(Matrix::Native(weight, 1.0)),
                _ => Ok(Matrix::Native(own()?.reshape(weight.rows(), weight.cols()), 1.0)),
            }
        })?;
        let mut copies: Vec<_> = weights.all_as_matrices().zip(table.views(&master).all().cloned()).collect();
        let mut roles = table.roles().into_iter();
        copies.retain(|(copy, _)| {
            let is_own_output = roles.next() == Some(Role::Output) && !has_row;
            is_apart || is_own_output || copy.precision() == Precision::Fp8
        });
        let drafter = Self {
            spec: spec.clone(),
            structure,
            master,
            apart: is_apart.then_some((layout, row)),
            bf16,
            weights,
            copies,
            embedding,
            lm_head,
            target_logits: target.spec.logits,
            frequencies: RopeSpec::new(spec.rope.clone(), spec.shape.head_dim).load(stream)?,
            loss: None,
            shortlist,
            average,
        };
        drafter.refresh_copies(stream).map(|()| drafter)
    }

    /// Has it scored by this loss, whichever a trainer's [`Objective`] names.
    pub fn with_loss(self, loss: TokenLoss) -> Self {
        Self { loss: Some(loss), ..self }
    }

    /// Brings all copies up to date with the master weights.
    pub(super) fn refresh_copies(&self, stream: &Stream) -> Result<()> {
        self.bf16.iter().try_for_each(|out| stream.run(Convert { x: &self.master, out }))?;
        self.refresh_separate_copies(stream)
    }

    /// The same for all but the bf16 row.
    pub(super) fn refresh_separate_copies(&self, stream: &Stream) -> Result<()> {
        self.copies.iter().try_for_each(|(matrix, source)| matrix.refresh(source, stream))
    }

    /// The logits of a pass's counted slots, row after row. `features` are those of its whole micro-batch.
    pub fn logits(&self, pass: &Pass, features: &Tensor, stream: &Stream, arena: &Arena) -> Result<Vec<f32>> {
        let work = Workspace { stream, arena };
        work.scope(|| {
            let pass = &*self.labelled(pass);
            let uploaded = self.upload(pass, features, work)?;
            let normed = &self.normed_slots(&uploaded, work)?;
            let logits = work.take(normed.rows(), self.lm_head.outputs())?;
            work.linear(normed, &self.lm_head, None, &logits)?;
            let head = self.structure.head.loss(self.head_input(normed, work), uploaded.for_head(pass))?;
            head.add_bias(0..normed.rows(), &logits)?;
            Ok(stream.read(&logits)?)
        })
    }

    /// Adds a pass to the totals, learns nothing from it, and returns its counted slots' outcomes.
    pub(super) fn score(
        &self,
        pass: &Pass,
        features: &Tensor,
        goal: Goal,
        totals: &Tensor,
        work: Workspace<'_>,
    ) -> Result<Tensor> {
        let pass = &*self.labelled(pass);
        let uploaded = self.upload(pass, features, work)?;
        let normed = self.normed_slots(&uploaded, work)?;
        self.scoring(goal, uploaded.for_head(pass), features, &normed, work).run(totals, None)
    }

    /// Adds the gradients of `sum(weight * loss)` over a pass. The step divides by its own sum of weights, or its rows.
    pub(super) fn learn(
        &self,
        pass: &Pass,
        features: &Tensor,
        goal: Goal,
        Sinks { gradients, totals, layer_done }: Sinks<'_>,
        work: Workspace<'_>,
    ) -> Result<()> {
        let backbone = &self.structure.backbone;
        let pass = &*self.labelled(pass);
        let uploaded = self.upload(pass, features, work)?;
        let slots = self.slots(&uploaded, work);
        let forward = backbone.forward(uploaded.x.clone(), &uploaded.context, slots, true)?;
        let d_normed = &work.take_like(&forward.normed)?;
        let reads_context = self.spec.architecture.reads_context();
        let d_context = reads_context.then(|| work.take_like(uploaded.context.normed())).transpose()?;
        let of = HeadPass { d_context: d_context.as_ref(), gradients: Some(gradients), ..uploaded.for_head(pass) };
        work.scope(|| self.scoring(goal, of, features, &forward.normed, work).run(totals, Some(d_normed)))?;
        backbone.backward(&forward, (d_normed, d_context), &uploaded.context, slots, gradients, layer_done)
    }

    /// A pass with the labels that this architecture's slots predict.
    pub(super) fn labelled<'p>(&self, pass: &'p Pass) -> Cow<'p, Pass> {
        if self.spec.architecture.drafts_from_anchor() { Cow::Owned(pass.shifted()) } else { Cow::Borrowed(pass) }
    }

    pub(super) fn head_input<'a>(&'a self, normed: &'a Tensor, work: Workspace<'a>) -> HeadInput<'a> {
        HeadInput { normed, embedding: &self.embedding, weights: &self.weights, work }
    }

    /// The counted slots of a pass with this architecture's labels, after the final norm.
    #[cfg(test)]
    pub(super) fn normed(&self, pass: &Pass, features: &Tensor, work: Workspace<'_>) -> Result<Vec<f32>> {
        work.scope(|| Ok(work.stream.read(&self.normed_slots(&self.upload(pass, features, work)?, work)?)?))
    }

    /// Computes the context and the slots' embeddings, and uploads the pass's layout.
    fn upload(&self, pass: &Pass, features: &Tensor, work: Workspace<'_>) -> Result<Uploaded> {
        let taps = &features.slice_rows(pass.context.clone()).slice_cols(0..self.spec.feature_width());
        let context = PackedContext::new(&self.structure.backbone, pass, taps, &self.frequencies, &self.weights, work)?;
        let mut slot_rows = vec![NO_ROW; pass.slots()];
        (0..).zip(&pass.counted).for_each(|(row, &slot)| slot_rows[slot as usize] = row);
        let counted = Counted { slots: work.column(&pass.counted)?, slot_rows: work.column(&slot_rows)? };
        let (tokens, of_slots) = pass.tokens(self.spec.mask_token);
        let distinct =
            Distinct { x: work.gather(&self.embedding, &work.column(&tokens)?)?, slot_rows: work.column(&of_slots)? };
        let places = work.column(&(0..pass.block_size as u32).cycle().take(pass.slots()).collect::<Vec<_>>())?;
        Ok(Uploaded { x: work.gather(&distinct.x, &distinct.slot_rows)?, context, distinct, counted, places })
    }

    fn slots<'a>(&'a self, uploaded: &'a Uploaded, work: Workspace<'a>) -> Slots<'a> {
        let Uploaded { distinct, counted, places, .. } = uploaded;
        Slots { work, weights: &self.weights, places, distinct: Some(distinct), counted: Some(counted) }
    }

    /// The counted slots after the final norm, with nothing saved for a backward pass.
    fn normed_slots(&self, uploaded: &Uploaded, work: Workspace<'_>) -> Result<Tensor> {
        let slots = self.slots(uploaded, work);
        Ok(self.structure.backbone.forward(uploaded.x.clone(), &uploaded.context, slots, false)?.normed)
    }

    fn scoring<'a>(
        &'a self,
        Goal { objective, sampler }: Goal,
        of: HeadPass<'a>,
        features: &'a Tensor,
        normed: &'a Tensor,
        work: Workspace<'a>,
    ) -> Scoring<'a> {
        let taps = self.spec.feature_width();
        Scoring {
            objective,
            loss: self.loss.unwrap_or(objective.loss.into()),
            of,
            input: self.head_input(normed, work),
            head: &*self.structure.head,
            head_needs_teacher: self.spec.architecture().needs_teacher(),
            lm_head: &self.lm_head,
            teacher: Teacher { features, final_state: taps..taps + normed.cols(), logits: self.target_logits },
            sampler,
        }
    }
}
