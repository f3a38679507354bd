//! One thread's target, loaded as its layout says.

use std::cell::RefCell;
use std::sync::Arc;

use dflash_kernels::ops::{Run, Runs};
use dflash_kernels::{Arena, Interconnect, Replays, Stream, Tensor};

use super::Layout;
use super::layout::Share;
use crate::Result;
use crate::layers::{CacheSize, DecodeStep, LayerCache, Phase};
use crate::target::Target;
use crate::workspace::Workspace;

/// Passes with other numbers of rows than the dry runs' align their tensors differently.
const ALIGNMENT_ROOM: usize = 16 << 20;

/// The rows of one pass, on the host.
#[derive(Clone, Copy)]
pub(crate) struct Tokens<'a> {
    pub(crate) ids: &'a [u32],
    pub(crate) lengths: &'a [usize],
    /// In decoding, where they lie in the KV cache.
    pub(crate) step: Option<(Phase, &'a [Run])>,
}

/// What a range's CUDA graph is known by.
#[derive(PartialEq, Eq, Hash)]
enum GraphKey {
    /// The phase, each row's tokens, and whether the features are wanted.
    Pass(Phase, Vec<usize>, bool),
    /// The rows, and the tokens that were drafted.
    Commit(usize, usize),
}

/// A range of layers, with this thread's KV cache for them.
struct Layers {
    target: Target,
    cache: Vec<LayerCache>,
    graphs: RefCell<Replays<GraphKey>>,
}

/// What a thread of a split target has on each device.
struct Station {
    stream: Arc<Stream>,
    residual: Tensor,
    /// For the range's taps and final state. Each is contiguous, as a copy between GPUs needs.
    outputs: Vec<Tensor>,
}

/// A target for one thread, whose results arrive on the device of that thread's own stream.
pub struct PlacedTarget {
    layout: Arc<Layout>,
    ranges: Vec<Layers>,
    /// Empty unless the target is split.
    stations: Vec<Station>,
}

impl Layers {
    fn run(
        &self,
        tokens: Tokens<'_>,
        embeds: bool,
        residual: &Tensor,
        outputs: &[Tensor],
        work: Workspace<'_>,
    ) -> Result<()> {
        let Self { target, cache, graphs } = self;
        let step = tokens.step.map(|(phase, runs)| DecodeStep::new(phase, runs, tokens.ids, work)).transpose()?;
        let batch = &target.batch(tokens.lengths, step.as_ref(), work)?;
        let ids = step.as_ref().map_or_else(|| work.column(tokens.ids), |step| Ok(step.ids.clone()))?;
        let run = || {
            if embeds {
                target.embed(&ids, residual, batch)?;
            }
            target.run(residual, outputs, cache, batch)
        };
        match tokens.step {
            None | Some((Phase::Prefill, _)) => run(),
            Some((phase, _)) => graphs.borrow_mut().run(
                GraphKey::Pass(phase, tokens.lengths.into(), !outputs.is_empty()),
                work.stream,
                run,
            ),
        }
    }

    fn commit(&self, accepted: &[Run], drafted: usize, Workspace { stream, arena }: Workspace<'_>) -> Result<()> {
        let Self { target, cache, graphs } = self;
        let runs = &Runs::new(stream, arena, accepted)?;
        graphs
            .borrow_mut()
            .run(GraphKey::Commit(accepted.len(), drafted), stream, || target.commit(runs, drafted, cache, stream))
    }
}

impl Share {
    /// Waits for the device's turn, and keeps it until the device has done `work`.
    fn take_turn(&self, stream: &Stream, work: impl FnOnce(Workspace<'_>) -> Result<()>) -> Result<()> {
        let mut turn = self.turn.lock();
        let measuring = Arena::measuring(stream);
        let arena = turn.arena.as_ref().filter(|_| !stream.is_dry_run()).unwrap_or(&measuring);
        arena.scope(|| work(Workspace { stream, arena }))?;
        turn.bytes = turn.bytes.max(measuring.peak() + ALIGNMENT_ROOM);
        Ok(stream.synchronize()?)
    }
}

fn cross(from: &Tensor, to: &Tensor, stream: &Stream) -> Result<()> {
    stream.charge_crossing(from.bytes(), Interconnect::Peer);
    Ok(stream.copy(from, to)?)
}

impl PlacedTarget {
    /// Loads every range, for the thread that works on `stream`. The layout must have had its dry run.
    pub fn load(layout: &Arc<Layout>, stream: &Stream) -> Result<Self> {
        Self::with_cache(layout, None, stream)
    }

    pub(crate) fn with_cache(layout: &Arc<Layout>, cache: Option<CacheSize>, home: &Stream) -> Result<Self> {
        let spec = &layout.model.spec;
        let mut placed = Self { layout: layout.clone(), ranges: Vec::new(), stations: Vec::new() };
        for Share { device, layers, turn } in &layout.shares {
            let own = (layout.shares.len() > 1).then(|| home.sibling(device)).transpose()?;
            let stream = own.as_deref().unwrap_or(home);
            let target = layout.load_range(layers.clone(), stream)?;
            let cache = cache.map(|size| spec.kv_cache(layers.clone(), size, stream)).transpose()?.unwrap_or_default();
            if let Some(stream) = own {
                // Besides the thread's own device, that of the range before reaches it.
                placed.stations.last().map(|before| before.stream.device().reach(device)).transpose()?;
                let buffer = |_| stream.alloc(layout.tokens, spec.hidden, stream.dtype());
                let outputs = (0..target.feature_width() / spec.hidden).map(buffer).collect::<Result<_, _>>()?;
                let residual = buffer(0)?;
                let mut turn = turn.lock();
                if turn.arena.is_none() && !stream.is_dry_run() {
                    turn.arena = Some(Arena::new(&stream, turn.bytes)?);
                }
                stream.synchronize()?;
                placed.stations.push(Station { stream, residual, outputs });
            }
            placed.ranges.push(Layers { target, cache, graphs: RefCell::default() });
        }
        Ok(placed)
    }

    /// The width of a token's features.
    pub fn feature_width(&self) -> usize {
        self.layout.model.spec.feature_width(&self.layout.tapped)
    }

    /// Writes the features of rows of token ids, one row after another. No row sees another.
    pub fn forward(&self, rows: &[&[u32]], features: &Tensor, stream: &Stream, arena: &Arena) -> Result<()> {
        let work = Workspace { stream, arena };
        let ids = &rows.concat();
        let lengths = &rows.iter().map(|row| row.len()).collect::<Vec<_>>();
        features.expect("the features", ids.len(), self.feature_width(), stream.dtype())?;
        work.scope(|| self.run(Tokens { ids, lengths, step: None }, Some(features), work).map(drop))
    }

    /// Takes tokens through all layers. In decoding it returns the residual stream after the last.
    pub(crate) fn run(&self, tokens: Tokens<'_>, features: Option<&Tensor>, work: Workspace<'_>) -> Result<Tensor> {
        let residual = work.take(tokens.ids.len(), self.layout.model.spec.hidden)?;
        let columns = features.map(|features| self.ranges[0].target.outputs_in(features)).unwrap_or_default();
        if let [whole] = &self.ranges[..] {
            work.scope(|| whole.run(tokens, true, &residual, &columns, work))?;
            return Ok(whole.target.result(&residual, &columns).clone());
        }
        let used = |buffer: &Tensor| buffer.slice_rows(0..tokens.ids.len());
        let mut taps = Vec::new();
        let mut x = None;
        for ((layers, station), share) in self.ranges.iter().zip(&self.stations).zip(&self.layout.shares) {
            let own = &used(&station.residual);
            let outputs: Vec<_> = station.outputs.iter().filter(|_| features.is_some()).map(used).collect();
            x.iter().try_for_each(|x| cross(x, own, &station.stream))?;
            share.take_turn(&station.stream, |work| layers.run(tokens, x.is_none(), own, &outputs, work))?;
            x = Some(layers.target.result(own, &outputs).clone());
            taps.extend(outputs);
        }
        for (tap, columns) in taps.iter().zip(&columns) {
            cross(tap, &residual, work.stream)?;
            work.stream.copy(&residual, columns)?;
        }
        x.iter().filter(|_| tokens.step.is_some()).try_for_each(|x| cross(x, &residual, work.stream))?;
        // The next pass overwrites the buffers that these copies read.
        work.stream.synchronize()?;
        Ok(residual)
    }

    /// Moves the recurrent states over the tokens that are `accepted` of those just `drafted`.
    pub(crate) fn commit(&self, accepted: &[Run], drafted: usize, work: Workspace<'_>) -> Result<()> {
        for (number, layers) in self.ranges.iter().enumerate() {
            if layers.cache.iter().all(|cache| !matches!(cache, LayerCache::Recurrent { .. })) {
                continue;
            }
            match self.stations.get(number) {
                Some(station) => {
                    self.layout.shares[number].take_turn(&station.stream, |work| layers.commit(accepted, drafted, work))
                }
                None => work.scope(|| layers.commit(accepted, drafted, work)),
            }?;
        }
        Ok(())
    }
}
