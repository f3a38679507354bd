//! The fastest layout of a stage that fits its GPUs and uses them all. Each one that is tried is planned in full.

use std::cell::RefCell;

use bytesize::ByteSize;
use dflash_kernels::GpuModel;
use serde_json::{Value, json};

use super::{Change, Planner, Stage};
use crate::Failure;

/// A layout must be this many times faster to replace a simpler one, and FP8 to replace bf16.
const WORTHWHILE: f64 = 1.03;
/// That of `pack`, and how often it may be halved.
const PASS_SLOTS: u64 = 8192;
const HALVINGS: u32 = 3;
/// That of `loader`, and how often both may be doubled. Beyond that the GPUs gain nothing.
const MICRO_BATCH_TOKENS: u64 = 4096;
const DOUBLINGS: u32 = 2;
/// Larger batches must be this many times faster to be worth their memory.
const WORTH_MEMORY: f64 = 1.003;
/// What a layout for training leaves free, since a display or another process's context would take it. Decoding sizes
/// itself to what it finds.
const HEADROOM: u64 = 600 << 20;
/// More GPUs than this are never advised.
const MOST_ADVISED: usize = 16;

#[derive(Clone, Copy, Default)]
struct Choice {
    is_fp8: bool,
    /// The GPUs with a target. If they are not all, the drafters have the others.
    targets: usize,
    /// The GPUs of one target.
    split: usize,
    shard: bool,
    offload: bool,
    halvings: u32,
    doublings: u32,
}

pub(crate) struct Layout {
    pub(crate) changes: Vec<Change>,
    pub(crate) stage: Stage,
    pub(crate) words: String,
    /// Its seconds a step, with FP8's handicap.
    score: f64,
    choice: Choice,
}

#[derive(Clone)]
pub(crate) struct Search<'a> {
    planner: Planner<'a>,
    pub(crate) number: usize,
    gpus: usize,
    /// The nodes that run the target, those that train, and those that pack with their `pass_slots`.
    targets: Vec<String>,
    drafters: Vec<String>,
    packs: Vec<(String, u64)>,
    /// The loaders with their `micro_batch_tokens`.
    loaders: Vec<(String, u64)>,
    /// Of the layouts tried: the least that one lacks, and why the last could not be planned.
    closest: RefCell<Option<(u64, String)>>,
    refusal: RefCell<Option<String>>,
}

fn names(ordinals: impl Iterator<Item = usize>) -> Vec<Value> {
    ordinals.map(|ordinal| format!("cuda:{ordinal}").into()).collect()
}

impl Choice {
    fn handicap(self) -> f64 {
        if self.is_fp8 { WORTHWHILE * WORTHWHILE } else { 1.0 }
    }

    fn leanest(self) -> Self {
        Self { shard: true, offload: true, halvings: HALVINGS, ..self }
    }

    fn splits(self) -> impl DoubleEndedIterator<Item = Self> {
        (1..=self.targets)
            .filter(move |split| self.targets.is_multiple_of(*split))
            .map(move |split| Self { split, ..self })
    }
}

impl<'a> Search<'a> {
    /// One for each stage that has something on GPUs to place.
    pub(crate) fn all(planner: &Planner<'a>, stages: &[Stage]) -> Result<Vec<Self>, Failure> {
        let settings = &planner.parse(&[])?.settings();
        Ok(stages
            .iter()
            .enumerate()
            .filter_map(|(number, stage)| Self::new(planner, settings, number, stage))
            .collect())
    }

    fn new(planner: &Planner<'a>, settings: &Value, number: usize, stage: &Stage) -> Option<Self> {
        let of_kinds = |kinds: &[&str]| -> Vec<String> {
            let is_wanted = |node: &&String| kinds.iter().any(|kind| settings["nodes"][node]["kind"] == *kind);
            stage.nodes.iter().filter(is_wanted).cloned().collect()
        };
        let sized = |kind: &str, key: &str, usual: u64| -> Vec<(String, u64)> {
            let size = |node: &str| settings["nodes"][node]["params"][key].as_u64().unwrap_or(usual);
            of_kinds(&[kind]).into_iter().map(|node| (node.clone(), size(&node))).collect()
        };
        let search = Self {
            planner: planner.clone(),
            number,
            gpus: planner.gpu_count(),
            targets: of_kinds(&["target-forward", "regenerate", "evaluate"]),
            drafters: of_kinds(&["drafter-step"]),
            packs: sized("pack", "pass_slots", PASS_SLOTS),
            loaders: sized("loader", "micro_batch_tokens", MICRO_BATCH_TOKENS),
            closest: RefCell::default(),
            refusal: RefCell::default(),
        };
        (stage.is_on_gpus && search.gpus > 0 && search.targets.len() + search.drafters.len() > 0).then_some(search)
    }

    fn drafter_gpus(&self, choice: Choice) -> std::ops::Range<usize> {
        choice.targets % self.gpus..self.gpus
    }

    fn changes(&self, choice: Choice) -> Vec<Change> {
        let Choice { is_fp8, targets, split, shard, offload, halvings, doublings } = choice;
        let precision = if is_fp8 { "fp8" } else { "auto" };
        let of_targets = names(0..targets);
        let of_targets =
            if split == 1 { json!(of_targets) } else { json!(of_targets.chunks(split).collect::<Vec<_>>()) };
        let mut changes = Vec::new();
        for node in &self.targets {
            changes
                .extend([Change::new(node, "devices", of_targets.clone()), Change::new(node, "precision", precision)]);
        }
        for node in &self.drafters {
            let devices = names(self.drafter_gpus(choice));
            changes.extend((devices.len() > 1).then(|| Change::new(node, "shard", shard)));
            changes.extend([
                Change::new(node, "devices", devices),
                Change::new(node, "precision", precision),
                Change::new(node, "offload", offload),
            ]);
        }
        let halved = |(node, slots): &(String, u64)| Change::new(node, "pass_slots", (slots >> halvings).max(32));
        changes.extend(self.packs.iter().filter(|_| halvings > 0).map(halved));
        for (nodes, key, usual) in
            [(&self.packs, "pass_slots", PASS_SLOTS), (&self.loaders, "micro_batch_tokens", MICRO_BATCH_TOKENS)]
        {
            let smaller = nodes.iter().filter(|(_, size)| doublings > 0 && *size < usual << doublings);
            changes.extend(smaller.map(|(node, _)| Change::new(node, key, usual << doublings)));
        }
        changes
    }

    fn words(&self, choice: Choice) -> String {
        let [targets, drafters] = [&self.targets, &self.drafters].map(|nodes| nodes.join(" and "));
        let others = self.drafter_gpus(choice).len();
        let parts = [
            Some(match (targets.is_empty() || drafters.is_empty(), choice.targets == self.gpus) {
                (true, _) => format!("{targets}{drafters} on each"),
                (false, true) => format!("{targets} and {drafters} together on each"),
                (false, false) => format!("{targets} on {} of them and {drafters} on {others}", choice.targets),
            }),
            Some(if choice.is_fp8 { "in FP8" } else { "in bf16" }.into()),
            (choice.split > 1).then(|| format!("each target split over {}", choice.split)),
            (choice.shard && others > 1).then(|| "the optimizer sharded".into()),
            choice.offload.then(|| "its state in host memory".into()),
            (choice.halvings > 0).then(|| "smaller passes".into()),
            (choice.doublings > 0).then(|| "larger micro-batches and passes".into()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn plan(&self, changes: &[Change]) -> Option<Stage> {
        self.planner.stage(self.number, changes).map_err(|error| self.refusal.replace(Some(error.to_string()))).ok()
    }

    /// `None` if it cannot be planned at all, and `Some(None)` if it does not fit.
    fn attempt(&self, choice: Choice) -> Option<Option<Layout>> {
        let changes = self.changes(choice);
        let stage = self.plan(&changes)?;
        if let Some(lack) = stage.shortfall(if self.drafters.is_empty() { 0 } else { HEADROOM }) {
            self.closest.replace_with(|closest| closest.take().into_iter().chain([lack]).min());
            return Some(None);
        }
        Some(Some(Layout {
            score: stage.seconds_per_step * choice.handicap(),
            words: self.words(choice),
            changes,
            stage,
            choice,
        }))
    }

    /// Every way to share out the GPUs in either precision, with a score that it cannot beat, the most promising first.
    fn placements(&self) -> Vec<(f64, Choice)> {
        let mut all = Vec::new();
        for is_fp8 in [false, true] {
            let precision = if is_fp8 { "fp8" } else { "auto" };
            let alone =
                |node: &String| [Change::new(node, "devices", names(0..1)), Change::new(node, "precision", precision)];
            let expanded = self.targets.iter().map(|node| Change::new(node, "keep_4bit", false));
            let changes: Vec<_> = self.targets.iter().chain(&self.drafters).flat_map(alone).chain(expanded).collect();
            let Some(stage) = self.plan(&changes) else { continue };
            let seconds = |nodes: &[String]| {
                stage.work.iter().filter(|work| nodes.contains(&work.node)).map(|work| work.shared_seconds).sum::<f64>()
            };
            // Decoding is the faster the more rows fit, so its time on one GPU is no bound.
            let of_targets = if self.drafters.is_empty() { 0.0 } else { seconds(&self.targets) };
            let of_drafters = seconds(&self.drafters);
            let mut add = |targets, least: f64| {
                let choice = Choice { is_fp8, targets, ..Choice::default() };
                all.push((least * choice.handicap(), choice));
            };
            add(self.gpus, (of_targets + of_drafters) / self.gpus as f64);
            for targets in (1..self.gpus).filter(|_| !self.targets.is_empty() && !self.drafters.is_empty()) {
                add(targets, (of_targets / targets as f64).max(of_drafters / (self.gpus - targets) as f64));
            }
        }
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all
    }

    /// Whether a placement fits when all is done to save memory.
    fn can_fit(&self, placement: Choice) -> bool {
        placement.splits().rev().find_map(|choice| self.attempt(choice.leanest())).flatten().is_some()
    }

    /// The fastest way to save as much memory as one split needs.
    fn economise(&self, choice: Choice) -> Option<Layout> {
        if self.drafters.is_empty() {
            return self.attempt(choice)?;
        }
        let mut best: Option<Layout> = None;
        let can_shard = self.drafter_gpus(choice).len() > 1;
        for (shard, offload) in [(false, false), (true, false), (true, true)].into_iter().skip(usize::from(!can_shard))
        {
            let with = |halvings| self.attempt(Choice { shard, offload, halvings, ..choice }).flatten();
            if let Some(layout) = with(0) {
                return faster(best, Some(layout));
            }
            let smallest = with(HALVINGS).map(|smallest| (1..HALVINGS).find_map(with).unwrap_or(smallest));
            best = faster(best, smallest);
        }
        best
    }

    pub(crate) fn fastest(&self) -> Option<Layout> {
        let mut best: Option<Layout> = None;
        let is_settled =
            |best: &Option<Layout>, least: f64| best.as_ref().is_some_and(|best| best.score <= least * WORTHWHILE);
        for (least, placement) in self.placements() {
            if is_settled(&best, least) {
                break;
            }
            let mut before = f64::INFINITY;
            let is_possible = std::cell::LazyCell::new(|| self.can_fit(placement));
            for choice in placement.splits().take_while(|choice| choice.split == 1 || *is_possible) {
                let Some(layout) = self.economise(choice) else { continue };
                let gains = layout.score * WORTHWHILE < std::mem::replace(&mut before, layout.score);
                best = faster(best, Some(layout));
                if !gains || is_settled(&best, least) {
                    break;
                }
            }
        }
        best.map(|layout| self.enlarged(layout))
    }

    /// Spends spare memory on larger batches, with which products and above all experts are more efficient. A split target
    /// needs many micro-batches in flight instead.
    fn enlarged(&self, layout: Layout) -> Layout {
        let choice = layout.choice;
        if self.drafters.is_empty() || choice.split > 1 || choice.halvings > 0 {
            return layout;
        }
        let larger = (1..=DOUBLINGS).map_while(|doublings| self.attempt(Choice { doublings, ..choice }).flatten());
        larger.fold(layout, |best, next| if next.score * WORTH_MEMORY < best.score { next } else { best })
    }

    /// Whether the stage would fit other GPUs, all shared or half for the targets.
    fn would_fit(&self, (gpus, model): (usize, GpuModel)) -> bool {
        let mut other = Self { gpus, ..self.clone() };
        other.planner.gpus = Some((gpus, model));
        let placement = |targets| Choice { is_fp8: model.fp8_tflops.is_some(), targets, ..Choice::default() };
        other.can_fit(placement(gpus)) || gpus > 1 && !self.drafters.is_empty() && other.can_fit(placement(gpus / 2))
    }

    /// After [`Search::fastest`] has found nothing: why, and the GPUs that would do for `all` stages.
    pub(crate) fn verdict(&self, all: &[Self]) -> String {
        let lack =
            self.closest.take().map(|(bytes, device)| format!("the closest lacks {} on {device}", ByteSize(bytes)));
        let fault = lack.or(self.refusal.take()).unwrap_or_default();
        let would_fit = |&gpus: &(usize, GpuModel)| all.iter().all(|search| search.would_fit(gpus));
        let counts = || (0..).map(|power| 1 << power).take_while(|&count| count <= MOST_ADVISED);
        let own = self.planner.gpus.map(|(_, model)| model).or_else(|| self.planner.own_model());
        let more = own
            .into_iter()
            .flat_map(|model| counts().filter(|&count| count > self.gpus).map(move |count| (count, model)));
        let larger = ["H200", "B200"]
            .into_iter()
            .filter_map(GpuModel::named)
            .filter(|model| own.is_none_or(|own| own.memory < model.memory));
        let fitting = [
            more.into_iter().find(would_fit),
            larger.flat_map(|model| counts().map(move |count| (count, model))).find(would_fit),
        ];
        let fitting: Vec<_> =
            fitting.into_iter().flatten().map(|(count, model)| format!("--gpus {count}x{}", model.name)).collect();
        let advice = match &fitting[..] {
            [] => format!("Nor would {MOST_ADVISED} of any known GPU"),
            _ => format!("It would fit {}", fitting.join(" or ")),
        };
        let nodes = [&self.targets[..], &self.drafters].concat().join(" and ");
        format!("no layout of {nodes} fits {} GPU(s): {fault}. {advice}", self.gpus)
    }
}

/// The earlier, and so the simpler, unless the later is clearly faster.
fn faster(earlier: Option<Layout>, later: Option<Layout>) -> Option<Layout> {
    earlier
        .into_iter()
        .chain(later)
        .reduce(|earlier, later| if later.score * WORTHWHILE < earlier.score { later } else { earlier })
}
