//! The recipe that `init` chooses for the user's own data. docs/recipes.md gives the reasons.

use dflash_nodes::Loader;
use serde_json::{Value, json};

/// The width of the model on which the rate was tuned, which is also the default target.
pub(super) const TUNED_WIDTH: usize = 576;
const TUNED_RATE: f64 = 6e-3;
const TUNED_SHORTLIST: usize = 4096;
/// A shortlist holds at least one token in so many.
const SHORTLIST_SHARE: usize = 16;
const TUNED_BATCH: usize = 32;
/// Under this, Muon's update takes too much of a step.
const SMALLEST_BATCH: usize = 8;
const FEWEST_STEPS: usize = 400;

/// The variables for any device.
pub(super) fn for_own_data() -> Value {
    json!({"steps": null, "architecture": "dflash2", "weighting": "dpace"})
}

/// The paper's sizes, which that data gets on a GPU.
pub(super) fn paper_sizes() -> Value {
    json!({
        "max_length": 4096, "max_new_tokens": 2048, "holdout": 64, "layers": 5, "block_size": 16, "anchors": 512,
        "eval_tokens": 512,
    })
}

/// What is added where there is memory for it: variables, and parameters of `drafter-step`.
pub(super) fn best(vocabulary: usize) -> [Value; 2] {
    let shortlist = (vocabulary / SHORTLIST_SHARE).next_power_of_two().max(TUNED_SHORTLIST);
    let variables = json!({"loss": "kl", "optimizer": "muon"});
    let params = json!({
        "start": "zero", "equilibrate": true, "momentum": 0.85, "schedule": "constant", "weight_decay": 0.1,
        "average": 0.1, "shortlist": shortlist,
    });
    [variables, params]
}

/// The batch for so many rows and GPUs, and the rate for that and the target's width.
pub(super) fn scaled(width: usize, rows: usize, gpus: usize) -> Value {
    let trained_rows = Loader::DEFAULT_EPOCHS as usize * rows;
    let mut batch = TUNED_BATCH;
    while trained_rows / batch < FEWEST_STEPS && batch / 2 >= SMALLEST_BATCH.max(gpus) {
        batch /= 2;
    }
    let by_width = TUNED_WIDTH as f64 / width.max(TUNED_WIDTH) as f64;
    let rate = TUNED_RATE * by_width * (batch as f64 / TUNED_BATCH as f64).sqrt();
    json!({"batch_size": batch, "lr": (rate * 1e5).round() / 1e5})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_falls_with_the_width_and_the_batch_with_the_data() {
        for (width, rows, gpus, batch, rate) in [
            (576, 26_856, 1, 32, 6e-3),
            (64, 26_856, 1, 32, 6e-3),
            (4096, 800_000, 8, 32, 8.4e-4),
            (4096, 2000, 1, 16, 6e-4),
            (576, 40, 1, 8, 3e-3),
            (576, 40, 16, 16, 4.24e-3),
        ] {
            assert_eq!(scaled(width, rows, gpus), json!({"batch_size": batch, "lr": rate}));
        }
    }
}
