//! Which layers of a target lie on which device, and whether its 4-bit weights stay so.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use dflash_kernels::{Arena, Cost, Device, GpuModel, Stream, Tensor};
use parking_lot::FairMutex;

use super::PlacedTarget;
use super::balance::balance;
use crate::model::TargetModel;
use crate::spec::Tapped;
use crate::target::Target;
use crate::weights::Form;
use crate::workspace::Workspace;
use crate::{Error, Precision, Result};

/// The working memory of one range, which the threads of a split target hold in turn.
#[derive(Default)]
pub(super) struct Turn {
    /// The most that a dry run has taken.
    pub(super) bytes: usize,
    pub(super) arena: Option<Arena>,
}

pub(crate) struct Share {
    pub(crate) device: Device,
    pub(crate) layers: Range<usize>,
    pub(super) turn: FairMutex<Turn>,
}

/// A target's place on its devices, before any of it is loaded.
pub struct Layout {
    pub(crate) model: Arc<TargetModel>,
    pub(crate) tapped: Tapped,
    pub(crate) form: Form,
    /// The most tokens in a pass.
    pub(crate) tokens: usize,
    pub(crate) shares: Vec<Share>,
    /// A device's bytes of arena and buffers for such a pass, where they were needed to decide.
    pub(crate) working_bytes: usize,
}

/// What was decided for a list of devices.
#[derive(Clone)]
pub(crate) struct Cut {
    ranges: Vec<Range<usize>>,
    keeps_4bit: bool,
    working_bytes: usize,
}

/// What one layer takes.
struct Demand {
    seconds: f64,
    weight_bytes: usize,
    arena_bytes: usize,
}

impl Layout {
    /// For the layers that give these features, in micro-batches of at most `tokens`. It fits what the devices' plans
    /// leave, if it can. Unless `keep_4bit` says, 4-bit weights are expanded if there is room for that.
    pub fn for_features(
        model: Arc<TargetModel>,
        tapped: &Tapped,
        precision: Precision,
        keep_4bit: Option<bool>,
        tokens: usize,
        devices: &[Device],
    ) -> Result<Self> {
        model.spec.check_taps(&tapped.taps)?;
        let depth = model.spec.depth(tapped);
        Self::whole(model, tapped, depth, precision.into(), tokens, &devices[0]).fitted(keep_4bit, devices, &|_| 0)
    }

    /// The first `depth` layers on one device.
    pub(crate) fn whole(
        model: Arc<TargetModel>,
        tapped: &Tapped,
        depth: usize,
        form: Form,
        tokens: usize,
        device: &Device,
    ) -> Self {
        let shares = vec![Share { device: device.clone(), layers: 0..depth, turn: FairMutex::default() }];
        Self { model, tapped: tapped.clone(), form, tokens, shares, working_bytes: 0 }
    }

    /// The same layers over `devices`, where the one of each number is to keep so many bytes free `besides`.
    pub(crate) fn fitted(
        mut self,
        keep_4bit: Option<bool>,
        devices: &[Device],
        besides: &dyn Fn(usize) -> usize,
    ) -> Result<Self> {
        let depth = self.shares[0].layers.end;
        let refusal = |reason: String| Err(Error::Settings(format!("{}: {reason}", self.model.source.name())));
        let has_4bit = keep_4bit != Some(false) && self.model.has_4bit()?;
        if keep_4bit == Some(true) && !has_4bit {
            return refusal(
                "its config declares no 4-bit weights, or an adapter is merged into them; leave keep_4bit out".into(),
            );
        } else if devices.len() > depth {
            return refusal(format!("{depth} layers are run, which cannot be split over {} devices", devices.len()));
        } else if devices.len() > 1 && !self.model.spec.can_be_split() {
            return refusal(
                "its layers share keys and values or per-layer embeddings, so it cannot be split over devices".into(),
            );
        } else if devices.iter().any(|device| device.is_gpu() != devices[0].is_gpu()) {
            return refusal("it cannot be split over GPUs and CPUs together".into());
        } else if devices.len() == 1 && !has_4bit {
            return Ok(self);
        }
        let model = self.model.clone();
        let mut cuts = model.cuts.lock();
        let Cut { ranges, keeps_4bit, working_bytes } =
            match cuts.entry((depth, devices.iter().map(Device::id).collect())) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(entry) => {
                    self.form.keeps_4bit = keep_4bit == Some(true);
                    let (mut cut, fits) = self.cut(depth, devices, besides)?;
                    if !fits && has_4bit && !self.form.keeps_4bit {
                        self.form.keeps_4bit = true;
                        cut = self.cut(depth, devices, besides)?.0;
                    }
                    entry.insert(cut).clone()
                }
            };
        let share =
            |(device, layers): (&Device, _)| Share { device: device.clone(), layers, turn: FairMutex::default() };
        let shares = devices.iter().zip(ranges).map(share).collect();
        Ok(Self { shares, working_bytes, form: Form { keeps_4bit, ..self.form }, ..self })
    }

    /// The best cut in its present form, and whether that fits.
    fn cut(&self, depth: usize, devices: &[Device], besides: &dyn Fn(usize) -> usize) -> Result<(Cut, bool)> {
        let size = if devices.len() == 1 { depth } else { 1 };
        let demands = (0..depth).step_by(size).map(|first| self.demand(first..first + size, &devices[0]));
        let demands = demands.collect::<Result<Vec<_>>>()?;
        // Each thread has a residual stream on every device, and its share of the features.
        let width = devices.len() * self.model.spec.hidden + 2 * self.model.spec.feature_width(&self.tapped);
        let buffers = if devices.len() == 1 { 0 } else { devices[0].dtype().bytes(self.tokens, width) };
        let working_bytes = buffers + demands.iter().map(|demand| demand.arena_bytes).max().unwrap_or(0);
        let room = |(number, device): (usize, &Device)| {
            let sharers = devices.iter().filter(|other| other.shares_memory_with(device)).count();
            device.room() / sharers as i64 - (working_bytes + besides(number)) as i64
        };
        let seconds: Vec<_> = demands.iter().map(|demand| demand.seconds).collect();
        let bytes: Vec<_> = demands.iter().map(|demand| demand.weight_bytes).collect();
        let (lack, ranges) = balance(&seconds, &bytes, &devices.iter().enumerate().map(room).collect::<Vec<_>>());
        let ranges = ranges.into_iter().map(|range| range.start * size..range.end * size).collect();
        Ok((Cut { ranges, keeps_4bit: self.form.keeps_4bit, working_bytes }, lack == 0.0))
    }

    fn demand(&self, layers: Range<usize>, device: &Device) -> Result<Demand> {
        let stream = &device.costing()?;
        let target = self.load_range(layers, stream)?;
        let arena = &Arena::measuring(stream);
        let work = Workspace { stream, arena };
        stream.take_cost();
        let lengths = [self.tokens];
        target.run(&work.take(self.tokens, self.model.spec.hidden)?, &[], &[], &target.batch(&lengths, None, work)?)?;
        // Only the ratios between layers count, and they are much the same on every device.
        let [seconds, _] = stream.take_cost().seconds(&GpuModel::ALL[0].rates());
        Ok(Demand { seconds, weight_bytes: stream.unplanned_bytes(), arena_bytes: arena.peak() })
    }

    pub(crate) fn load_range(&self, layers: Range<usize>, stream: &Stream) -> Result<Target> {
        Target::load_range(&self.model, layers, &self.tapped, self.form, stream)
    }

    /// Its devices, in the order of the layers.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.shares.iter().map(|share| &share.device)
    }

    /// Whether 4-bit weights stay so.
    pub fn keeps_4bit(&self) -> bool {
        self.form.keeps_4bit
    }

    /// Goes through a micro-batch of `tokens` for the thread of a dry-run stream. Returns that thread's bytes of arena,
    /// and the cost over all devices.
    pub fn dry_run(self: &Arc<Self>, tokens: usize, stream: &Stream) -> Result<(usize, Cost)> {
        self.dry_run_rows(tokens, tokens, stream)
    }

    /// The same for tokens in rows of this `length`.
    pub fn dry_run_rows(self: &Arc<Self>, tokens: usize, length: usize, stream: &Stream) -> Result<(usize, Cost)> {
        let target = PlacedTarget::load(self, stream)?;
        let arena = Arena::measuring(stream);
        let features = Tensor::phantom(tokens, target.feature_width(), stream.dtype());
        stream.take_cost();
        target.forward(&vec![0; tokens].chunks(length).collect::<Vec<_>>(), &features, stream, &arena)?;
        Ok((arena.peak(), stream.take_cost()))
    }

    /// After the dry runs, enters the working memory that its threads share in the devices' plans.
    pub fn reserve(&self, purpose: &str) {
        self.shares.iter().for_each(|share| share.device.reserve(purpose, share.turn.lock().bytes));
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let share = |Share { device, layers, .. }: &Share| {
            format!("layers {} to {} on {}", layers.start, layers.end - 1, device.id())
        };
        write!(f, "{}", self.shares.iter().map(share).collect::<Vec<_>>().join(", "))?;
        f.write_str(if self.keeps_4bit() { ", kept in 4 bits" } else { "" })
    }
}
