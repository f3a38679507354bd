//! The backward pass against finite differences of the forward pass, for every architecture, loss and weighting.

mod stop_gradient;

use dflash_kernels::ops::{Fill, Outcome};
use dflash_kernels::{Dtype, Tensor};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::stop_gradient::Terms;
use super::*;
use crate::Precision;
use crate::target::Tapped;
use crate::testing::Fixture;
use crate::weights::Matrix;

const BLOCK: usize = 4;
const RANKS: usize = 3;
/// The length of a difference's step in weight space, and the most that it may change the loss by.
const STEP: f32 = 1e-2;
/// How far all logits must be from a kink or a jump of the loss.
const MARGIN: f64 = 2e-2;
/// Of the gradient's length.
const TOLERANCE: f64 = 2e-3;

/// The values that a choice takes in a pipeline file.
fn choices<T: schemars::JsonSchema + serde::de::DeserializeOwned>() -> Vec<T> {
    let schema = schemars::schema_for!(T).to_value();
    schema["oneOf"].as_array().unwrap().iter().map(|one| T::deserialize(&one["const"]).unwrap()).collect()
}

fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// Each counted slot's weight over the step's divisor, from the definitions. No gradient flows through these.
fn slot_weights(objective: Objective, pass: &Pass, outcomes: &[Outcome], rows: usize) -> Vec<f64> {
    let slots = || pass.counted.iter().map(|&slot| slot as usize);
    if objective.weighting == Weighting::Decay {
        let weights: Vec<_> = slots().map(|slot| (-((slot % BLOCK) as f64) / objective.gamma).exp()).collect();
        return weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect();
    }
    let smoothed = |outcome: &Outcome| (f64::from(outcome.of_label - outcome.log_sum).exp() + 1.0) / 2.0;
    let block_of = |slot: usize| slots().zip(outcomes).filter(move |(other, _)| other / BLOCK == slot / BLOCK);
    let reach = |last| block_of(last).filter(|(slot, _)| *slot <= last).map(|(_, of)| smoothed(of)).product::<f64>();
    let weight = |first| block_of(first).filter(|(slot, _)| *slot >= first).map(|(slot, _)| reach(slot)).sum::<f64>();
    slots().map(|slot| weight(slot) / rows as f64).collect()
}

fn check(
    architecture: ArchitectureKind,
    loss: TokenLoss,
    weighting: Weighting,
    layers: usize,
    shortlist: Option<usize>,
) {
    let objective = Objective { loss: Loss::Ce, weighting, gamma: 3.0 };
    // With a vocabulary of 16 every token is a selector's candidate, so the loss has no jumps.
    let fixture = Fixture::new("qwen3");
    let work = fixture.work();
    let stream = work.stream;
    let given = DrafterOverrides {
        architecture: Some(architecture),
        layers: Some(layers),
        sliding_window: Some(6),
        ..DrafterOverrides::default()
    };
    let spec = DrafterSpec::for_target(&fixture.model.spec, &[1, 3], BLOCK, 15, &given).unwrap();
    // With few of LiLiCorr's candidates, few ranks can swap. A head narrower than the backbone has every part.
    let mut config = spec.to_json(&fixture.model.spec);
    for (key, size) in
        [("candidate_topk", RANKS), ("hidden_size", 12), ("factor_dim", 6), ("num_heads", 2), ("num_layers", 1)]
    {
        config["dflash_config"][format!("lilicorr_{key}")] = size.into();
    }
    shortlist.into_iter().for_each(|size| config["dflash_config"]["selector_top_k"] = size.into());
    let spec = DrafterSpec::from_json(&config).unwrap();
    let training = Training { shortlist, ..Training::new(Precision::Native) };
    let drafter =
        Drafter::load_to_train(&spec, &Start::Random(3), &fixture.model, training, stream).unwrap().with_loss(loss);
    let ids: Vec<u32> = (0..23).map(|i| (i * i + 3 * i) % 15).collect();
    let mask: Vec<_> = (0..23).map(|i| i != 12).collect();
    let rows = [(0..16, vec![0, 7, 10, 14]), (16..23, vec![1, 3])].map(|(range, anchors)| AnchoredRow {
        ids: &ids[range.clone()],
        mask: &mask[range],
        anchors,
    });
    let pass = &Pass::lay_out(&rows, BLOCK, 100)[0];
    let features = &fixture.features(&Tapped { taps: vec![1, 3], final_state: true }, &[rows[0].ids, rows[1].ids]);

    // At their usual sizes and first values, many terms would be too small to show.
    [features, &drafter.embedding].into_iter().for_each(|x| work.run(Fill::normal(x, 1, 1.0)).unwrap());
    let Matrix::Native(lm_head, _) = &drafter.lm_head else { unreachable!("the precision is native") };
    work.run(Fill::normal(lm_head, 2, 0.3)).unwrap();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut noise = |count| (0..count).map(|_| random.random_range(-1f32..1.0)).collect::<Vec<_>>();
    let views: Vec<Tensor> = drafter.structure.table.iter().map(|parameter| parameter.view(&drafter.master)).collect();
    let moved =
        |from: &[f32], along: &[f32], by: f32| from.iter().zip(along).map(|(x, d)| x + by * d).collect::<Vec<_>>();
    let first: Vec<_> = views.iter().map(|view| stream.read(view).unwrap()).collect();
    let terms = |drafter: &Drafter| Terms::of(drafter, loss, pass, features, work);
    // A difference must not reach across a kink or a jump of the loss, and every term must count.
    let at_start = loop {
        for (view, first) in views.iter().zip(&first) {
            stream.write(view, &moved(first, &noise(view.count()), 0.25)).unwrap();
        }
        if let Some(terms) = Some(terms(&drafter)).filter(|terms| terms.margin > MARGIN && terms.has_all) {
            break terms;
        }
    };
    let slopes = at_start.slopes(&drafter, loss, pass, features, work);

    let recipe = Recipe { objective, optimizer: Optimizer::Adamw, clip: 1.0, weight_decay: 0.0 };
    let mut trainer = Trainer::new(drafter, recipe, None, stream).unwrap();
    trainer.accumulate(pass, features, false, stream, work.arena).unwrap();
    let totals = &stream.alloc(1, super::losses::TOTALS_WIDTH, Dtype::F32).unwrap();
    let outcomes = || -> Vec<Outcome> {
        let scored = work
            .scope(|| Ok(stream.read(&trainer.drafter().score(pass, features, trainer.goal(), totals, work)?)?));
        bytemuck::cast_slice(&scored.unwrap()).into()
    };
    let weights = slot_weights(objective, &trainer.drafter().labelled(pass), &outcomes(), rows.len());
    let total = || {
        let mut losses: Vec<_> = outcomes().iter().map(|outcome| f64::from(outcome.loss)).collect();
        if slopes.iter().any(|&slope| slope != 0.0) {
            let overlaps = terms(trainer.drafter()).overlaps;
            (0..losses.len()).for_each(|slot| losses[slot] -= slopes[slot] * overlaps[slot]);
        }
        losses.iter().zip(&weights).map(|(loss, weight)| loss * weight).sum::<f64>()
    };

    for ((name, gradient), view) in trainer.gradients(stream).unwrap().iter().zip(&views) {
        let at = stream.read(view).unwrap();
        // Along the gradient a wrong size shows, and along noise a missing part.
        for direction in [gradient.clone(), noise(at.len()), noise(at.len())] {
            // LiLiCorr's head moves no logit, and its weak gradients need a longer step to rise above rounding.
            let mut length = STEP / norm(gradient).max(if name.starts_with("lilicorr.") { 0.03 } else { 1.0 });
            let swaps_candidates = |by: f32| {
                stream.write(view, &moved(&at, &direction, by / norm(&direction))).unwrap();
                terms(trainer.drafter()).candidates != at_start.candidates
            };
            while !at_start.candidates.is_empty() && (swaps_candidates(length) || swaps_candidates(-length)) {
                length /= 2.0;
            }
            let step = length / norm(&direction);
            // Of the fourth order: a plain central difference is itself further off than the tolerance.
            let term = |(steps, weight): (f32, f64)| {
                stream.write(view, &moved(&at, &direction, steps * step)).unwrap();
                weight * total()
            };
            let stencil = [(-1.0, 1.0), (-0.5, -8.0), (0.5, 8.0), (1.0, -1.0)];
            let measured = stencil.map(term).iter().sum::<f64>() / f64::from(6.0 * length);
            let claimed = gradient.iter().zip(&direction).map(|(g, d)| g * d).sum::<f32>() / norm(&direction);
            let error = (measured - f64::from(claimed)).abs() / f64::from(norm(gradient));
            assert!(
                error < TOLERANCE,
                "{architecture:?}, {loss:?}, {weighting:?}, {name}: {measured} against {claimed}, {error}"
            );
        }
        stream.write(view, &at).unwrap();
    }
}

#[test]
fn every_gradient_is_the_slope_of_the_loss() {
    for architecture in ArchitectureKind::all() {
        // Each loss meets each architecture once, and each weighting in turn.
        let turn = ArchitectureKind::all().position(|other| other == architecture).unwrap();
        let weightings = choices::<Weighting>().into_iter().cycle().skip(turn);
        choices::<TokenLoss>()
            .into_iter()
            .zip(weightings)
            .for_each(|(loss, by)| check(architecture, loss, by, 1, None));
        // One layer is first and last at once, and of three one is neither.
        choices::<Weighting>().into_iter().for_each(|by| check(architecture, architecture.usual_loss(), by, 3, None));
    }
}

#[test]
fn so_it_is_over_a_shortlist() {
    for architecture in ArchitectureKind::all().filter(|architecture| architecture.takes_shortlist()) {
        check(architecture, TokenLoss::Ce, Weighting::Decay, 1, Some(8));
        check(architecture, TokenLoss::Kl, Weighting::Dpace, 1, Some(8));
    }
}
