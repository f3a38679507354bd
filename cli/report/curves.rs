//! A drafter's lines of metrics, and their charts.

use std::collections::BTreeMap;

use serde_json::Value;

use super::chart::{Series, figure};
use crate::terminal::one_line;

/// A drafter's figures are means over this many last steps.
pub(super) const RECENT: usize = 20;
/// Title, the key of the training rows' figure, and that of the held-out rows'.
const CURVES: [(&str, &str, &str); 5] = [
    ("Acceptance length", "acceptance", "eval_acceptance"),
    ("Cross-entropy", "cross_entropy", "eval_cross_entropy"),
    ("Loss", "loss", "eval_loss"),
    ("Tokens per second", "tokens_per_s", ""),
    ("Learning rate", "lr", ""),
];

type Points = Vec<(f64, f64)>;

/// What is kept of one node's lines.
#[derive(Default)]
pub(super) struct Curves {
    by_step: BTreeMap<String, Points>,
    slots: Vec<Vec<Value>>,
    held_out_slots: Vec<Vec<Value>>,
}

impl Curves {
    pub(super) fn add(&mut self, line: &Value) {
        for key in CURVES.iter().flat_map(|(_, own, held_out)| [own, held_out]).chain(&["accuracy"]) {
            let point = line["step"].as_f64().zip(line[key].as_f64());
            self.by_step.entry((*key).into()).or_default().extend(point);
        }
        self.slots.extend(line["slot_accuracy"].as_array().cloned());
        self.slots.drain(..self.slots.len().saturating_sub(RECENT));
        if let Some(slots) = line["eval_slot_accuracy"].as_array() {
            self.held_out_slots = vec![slots.clone()];
        }
    }

    /// The mean of a figure's last values.
    pub(super) fn recent(&self, key: &str, count: usize) -> Option<f64> {
        mean(&self.by_step[key].iter().rev().take(count).map(|point| point.1).collect::<Vec<_>>())
    }
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

fn by_slot(lines: &[Vec<Value>]) -> Points {
    let of_slot = |slot: usize| mean(&lines.iter().filter_map(|line| line.get(slot)?.as_f64()).collect::<Vec<_>>());
    (0..lines.first().map_or(0, Vec::len)).filter_map(|slot| Some((slot as f64 + 1.0, of_slot(slot)?))).collect()
}

/// Every chart, with a colour for each of the named drafters.
pub(super) fn charts(drafters: &[(&str, &Curves)]) -> String {
    let both = |points: &dyn Fn(&Curves, bool) -> Points| {
        let of_drafter = |(colour, &(name, curves)): (usize, &(&str, &Curves))| {
            [false, true].map(|is_dashed| {
                let name = one_line(name) + if is_dashed { ", held out" } else { "" };
                Series { name, colour, is_dashed, points: points(curves, is_dashed) }
            })
        };
        drafters.iter().enumerate().flat_map(of_drafter).collect()
    };
    let curve = |(title, own, held_out)| {
        figure(title, "step", both(&|curves, is| curves.by_step[if is { held_out } else { own }].clone()))
    };
    let slots = both(&|curves, is_held_out| by_slot(if is_held_out { &curves.held_out_slots } else { &curves.slots }));
    let mut figures = CURVES.map(curve).to_vec();
    figures.insert(1, figure("Accuracy by position, at the end", "slot", slots));
    figures.concat()
}
