//! What a block may see, which slots count, and that cutting a step changes nothing.

use dflash_kernels::{Arena, DeviceId, DeviceOptions, Devices, Stream, Tensor};
use dflash_models::drafter::*;
use dflash_models::target::{Tapped, Target, TargetModel};
use dflash_models::{Precision, Source};
use serde_json::json;

const WIDTH: usize = 64;

struct Bench {
    stream: Stream,
    arena: Arena,
    model: TargetModel,
}

impl Bench {
    fn new(model_type: &str) -> Self {
        let config = json!({
            "model_type": model_type, "hidden_size": WIDTH / 2, "intermediate_size": 40, "num_hidden_layers": 5, "vocab_size": 50,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let stream = Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0)).unwrap().stream().unwrap();
        let model = TargetModel::open(Source::new(folder.path().to_str().unwrap()).unwrap(), Some(1)).unwrap();
        Self { arena: Arena::new(&stream, 64 << 20).unwrap(), stream, model }
    }

    fn trainer(&self, block_size: usize, window: Option<usize>) -> Trainer {
        let mut given = DrafterOverrides::default();
        given.layers = Some(2);
        given.sliding_window = window;
        let config = DrafterSpec::for_target(&self.model.spec, &[1, 3], block_size, 49, &given).unwrap();
        let drafter = Drafter::load(&config, &Start::Random(3), &self.model, Precision::Native, &self.stream).unwrap();
        let objective = Objective { loss: Loss::Ce, weighting: Weighting::Decay, gamma: 4.0 };
        Trainer::new(
            drafter,
            Recipe { objective, optimizer: Optimizer::Adamw, clip: 1.0, weight_decay: 0.0 },
            None,
            &self.stream,
        )
        .unwrap()
    }

    fn features(&self, rows: &[&[u32]]) -> Tensor {
        let features = self.arena.take(rows.concat().len(), WIDTH).unwrap();
        Target::load(&self.model, &Tapped::only(&[1, 3]), Precision::Native, &self.stream)
            .unwrap()
            .forward(rows, &features, &self.stream, &self.arena)
            .unwrap();
        features
    }
}

fn ids(length: u32, salt: u32) -> Vec<u32> {
    (0..length).map(|i| (i * i + salt * i + salt) % 49).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / b.iter().map(|b| b * b).sum::<f32>()).sqrt()
}

#[test]
fn no_block_sees_its_anchor_the_future_or_another_block() {
    let bench = Bench::new("qwen3");
    let ids = ids(40, 1);
    for window in [None, Some(16)] {
        let trainer = bench.trainer(16, window);
        // The block at 24 only makes the later features part of the pass.
        let logits = |changed_from: usize, anchors: &[usize]| {
            let features = bench.features(&[&ids]);
            bench
                .stream
                .write(&features.slice_rows(changed_from..40), &vec![3f32; (40 - changed_from) * WIDTH])
                .unwrap();
            let pass =
                &Pass::lay_out(&[AnchoredRow { ids: &ids, mask: &[true; 40], anchors: anchors.into() }], 16, 9)[0];
            let logits = trainer.drafter().logits(pass, &features, &bench.stream, &bench.arena).unwrap();
            logits.chunks(15 * 50).map(Vec::from).collect::<Vec<_>>()
        };
        let [plain, from_12, from_11] = [40, 12, 11].map(|from| logits(from, &[10, 12, 24]));
        assert_eq!(plain[..2], from_12[..2]);
        assert!(plain[0] == from_11[0] && plain[1] != from_11[1] && plain[2] != from_12[2]);
        assert!(distance(&logits(40, &[12])[0], &plain[1]) < 1e-5);
    }
}

#[test]
fn a_row_has_the_same_features_alone_and_packed_after_another() {
    for model_type in ["llama", "qwen3_5_text"] {
        let bench = Bench::new(model_type);
        let first = ids(70, 1);
        let second = ids(45, 2);
        let packed = bench.stream.read(&bench.features(&[&first, &second]).slice_rows(70..115)).unwrap();
        assert!(distance(&packed, &bench.stream.read(&bench.features(&[&second])).unwrap()) < 1e-5, "{model_type}");
    }
}

#[test]
fn only_supervised_slots_inside_the_row_count() {
    let (ids, mask): (Vec<u32>, Vec<_>) = (100..144).map(|id| (id, (108..140).contains(&id))).unzip();
    for length in [40, 44] {
        let pass =
            &Pass::lay_out(&[AnchoredRow { ids: &ids[..length], mask: &mask[..length], anchors: vec![37] }], 4, 1)[0];
        assert_eq!((&pass.counted[..], &pass.labels[..]), (&[1, 2][..], &[138, 139][..]));
    }
    assert_eq!(draw_anchors(&mask, 100, [0, 0, 1]), (8..39).collect::<Vec<_>>());
    let drawn = |key| draw_anchors(&mask, 8, key);
    assert!(
        drawn([0, 0, 1]).is_sorted_by(|a, b| a < b)
            && drawn([0, 0, 1]).len() == 8
            && drawn([0, 0, 1]) == drawn([0, 0, 1])
    );
    assert!([[1, 0, 1], [0, 1, 1], [0, 0, 2]].iter().all(|&other| drawn(other) != drawn([0, 0, 1])));
}

#[test]
fn rows_of_one_and_eight_anchors_give_the_same_gradients_together_and_apart() {
    let bench = Bench::new("qwen3");
    let short = ids(6, 1);
    let long = ids(30, 2);
    let step = |groups: &[&[usize]], most_blocks| {
        let mut trainer = bench.trainer(4, Some(8));
        let row = |&i: &usize| match i {
            0 => AnchoredRow { ids: &short, mask: &[true; 6], anchors: vec![0] },
            _ => AnchoredRow { ids: &long, mask: &[true; 30], anchors: vec![0, 1, 5, 9, 14, 20, 27, 28] },
        };
        for rows in groups.iter().map(|group| group.iter().map(row).collect::<Vec<_>>()) {
            let features = bench.features(&rows.iter().map(|row| row.ids).collect::<Vec<_>>());
            for pass in Pass::lay_out(&rows, 4, most_blocks) {
                trainer.accumulate(&pass, &features, false, &bench.stream, &bench.arena).unwrap();
            }
        }
        (trainer.gradients(&bench.stream).unwrap(), trainer.update(0.0, &bench.stream, &bench.arena).unwrap())
    };
    let (together, metrics) = step(&[&[0, 1]], 100);
    assert!(metrics.grad_norm.is_finite() && (metrics.rows, metrics.tokens) == (2, 36));
    for (gradients, other) in [step(&[&[0], &[1]], 100), step(&[&[1, 0]], 2)] {
        assert!(
            (other.loss / metrics.loss - 1.0).abs() < 1e-6
                && (other.rows, other.tokens, other.accuracy) == (2, 36, metrics.accuracy)
        );
        gradients.iter().zip(&together).for_each(|((name, a), (_, b))| assert!(distance(a, b) < 1e-5, "{name}"));
    }
}

#[test]
fn a_first_update_far_below_bf16s_resolution_reaches_the_rounded_weights_on_average() {
    const UPDATE: f32 = 1e-5;
    let bench = Bench::new("qwen3");
    let weights = bench.trainer(4, None).snapshot().read_weights(&bench.stream).unwrap();
    let noise: Vec<_> = weights.iter().filter(|named| named.shape.len() == 2).flat_map(|named| &named.values).collect();
    let round = |value: f32| half::bf16::from_f32(value).to_f32();
    let moved = noise.iter().map(|&&value| round(value + UPDATE) - round(value)).sum::<f32>() / noise.len() as f32;
    assert!((moved / UPDATE - 1.0).abs() < 0.1, "{moved}");
}
