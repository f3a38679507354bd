//! Gives the comparisons in this folder what no command prints.
//!
//! `probe numbers REQUEST OUT` writes features, and with a drafter its logits, loss and gradients, as safetensors.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use dflash_flow::kernels::{Arena, DeviceOptions, Devices};
use dflash_flow::models::drafter::{
    AnchoredRow, Drafter, DrafterSpec, Loss, Objective, Optimizer, Pass, Recipe, Start, TokenLoss, Trainer, Weighting,
};
use dflash_flow::models::target::{Layout, PlacedTarget, Tapped, TargetModel};
use dflash_flow::models::{Precision, Source};
use safetensors::tensor::{Dtype, TensorView};
use serde::Deserialize;

#[derive(Deserialize)]
struct Request {
    model: String,
    device: dflash_flow::engine::DeviceName,
    #[serde(default)]
    fp8: bool,
    keep_4bit: Option<bool>,
    taps: Vec<usize>,
    rows: Vec<Row>,
    drafter: Option<Training>,
}

#[derive(Deserialize)]
struct Row {
    ids: Vec<u32>,
    #[serde(default)]
    mask: Vec<bool>,
    #[serde(default)]
    anchors: Vec<usize>,
}

#[derive(Deserialize)]
struct Training {
    folder: String,
    gamma: f64,
    most_blocks: usize,
    loss: Option<TokenLoss>,
    #[serde(default)]
    weighting: Weighting,
    #[serde(default)]
    optimizer: Optimizer,
    /// The rate of the one update, after which the weights are given too.
    #[serde(default)]
    lr: f32,
}

type Named = Vec<(String, Vec<f32>)>;

fn numbers(request: &Request) -> Result<Named, Box<dyn Error>> {
    let stream = &Devices::with_options(DeviceOptions::from_env())
        .open(dflash_flow::nodes::device_id(request.device))?
        .stream()?;
    let model = Arc::new(TargetModel::open(Source::new(&request.model)?, None)?);
    let arena = &Arena::new(stream, 4 << 30)?;
    let ids: Vec<_> = request.rows.iter().map(|row| &row.ids[..]).collect();
    let precision = if request.fp8 { Precision::Fp8 } else { Precision::Native };
    let final_state = request.drafter.is_some();
    let tapped = &Tapped { taps: request.taps.clone(), final_state };
    let devices = std::slice::from_ref(stream.device());
    let layout =
        Layout::for_features(model.clone(), tapped, precision, request.keep_4bit, ids.concat().len(), devices)?;
    let target = PlacedTarget::load(&layout.into(), stream)?;
    let features = &stream.alloc(ids.concat().len(), target.feature_width(), stream.dtype())?;
    target.forward(&ids, features, stream, arena)?;
    let mut results = vec![("features".to_owned(), stream.read(features)?)];
    let Some(Training { ref folder, gamma, most_blocks, loss, weighting, optimizer, lr }) = request.drafter else {
        return Ok(results);
    };

    let source = Source::new(folder)?;
    let config = DrafterSpec::load(&source, Some(&model.spec))?;
    let drafter = Drafter::load(&config, &Start::From(source), &model, precision, stream)?;
    let drafter = drafter.with_loss(loss.unwrap_or(config.architecture().usual_loss()));
    let recipe = Recipe {
        objective: Objective { loss: Loss::default(), weighting, gamma },
        optimizer,
        clip: 1.0,
        weight_decay: 0.0,
    };
    let mut trainer = Trainer::new(drafter, recipe, None, stream)?;
    let rows: Vec<_> = request
        .rows
        .iter()
        .map(|row| AnchoredRow { ids: &row.ids, mask: &row.mask, anchors: row.anchors.clone() })
        .collect();
    let mut logits = Vec::new();
    for pass in Pass::lay_out(&rows, config.block_size, most_blocks) {
        logits.extend(trainer.drafter().logits(&pass, features, stream, arena)?);
        trainer.accumulate(&pass, features, false, stream, arena)?;
    }
    results.extend(trainer.gradients(stream)?);
    let metrics = trainer.update(lr, stream, arena)?;
    let updated = trainer.snapshot().read_weights(stream)?;
    results.extend(updated.into_iter().map(|weight| (format!("updated {}", weight.name), weight.values)));
    let scalars = [
        ("loss", metrics.loss),
        ("accuracy", metrics.accuracy),
        ("acceptance", metrics.acceptance),
        ("grad_norm", metrics.grad_norm),
    ];
    results.extend(scalars.map(|(name, value)| (name.to_owned(), vec![value as f32])));
    results.push(("logits".to_owned(), logits));
    Ok(results)
}

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [mode, request, out] if mode == "numbers" => {
            let results = numbers(&serde_json::from_slice(&std::fs::read(request)?)?)?;
            let mut views = Vec::new();
            for (name, values) in &results {
                views.push((name, TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values))?));
            }
            Ok(safetensors::serialize_to_file(views, None, Path::new(out))?)
        }
        _ => Err("usage: probe numbers REQUEST OUT".into()),
    }
}
