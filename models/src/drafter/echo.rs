//! A start at which the drafter already works as a poor one: attention carries the target's last tap, and the anchor's
//! embedding, to the LM head in the basis that they came in. From plain noise it has to find that path first.

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::DrafterSpec;
use super::parameters::DEVIATION;
use super::spec::Structure;
use crate::model::TargetModel;
use crate::{Result, Shape};

/// Of the target's final norm. At its full size the first drafts are sure and wrong.
const CONFIDENCE: f32 = 0.3;
/// Of queries and keys, so that attention is not a plain mean over the context.
const SHARPNESS: f32 = 2.0;

/// Rearranges a flat row of noise.
pub(super) fn arrange(spec: &DrafterSpec, target: &TargetModel, flat: &Tensor, stream: &Stream) -> Result<()> {
    let Structure { table, backbone, .. } = spec.structure();
    let views = table.views(flat);
    let Shape { hidden, head_dim, .. } = spec.shape;
    let (q_width, kv_width) = spec.shape.attention_widths();
    // A plugin does not say where its target's final norm is.
    let final_norm = target.origin().1.is_none().then(|| target.final_norm(stream)).transpose()?;
    let fc = &views[backbone.fc];
    stream.run(Fill::constant(fc, 0.0))?;
    if stream.is_dry_run() {
        return Ok(());
    }
    let final_norm = final_norm.map_or(Ok(vec![1.0; hidden]), |norm| stream.read(&norm.weight))?;
    let confidence = CONFIDENCE * target.spec.logits.scale;
    stream.write(&views[backbone.norm], &final_norm.iter().map(|weight| weight * confidence).collect::<Vec<_>>())?;

    // Each row is as long as one of noise over a single tap.
    let mut diagonal = vec![0.0; hidden * hidden];
    diagonal.iter_mut().step_by(hidden + 1).for_each(|value| *value = DEVIATION * (hidden as f32).sqrt());
    stream.write(&fc.slice_cols(fc.cols() - hidden..fc.cols()), &diagonal)?;

    let value_row = |input: usize| input / (head_dim * q_width / kv_width) * head_dim + input % head_dim;
    for layer in &backbone.layers {
        // Each head's part of `o_proj` is the transpose of its `v_proj`, at a size at which together they keep, on
        // average, what they are given.
        let v_proj = views[layer.qkv].slice_rows(q_width + kv_width..q_width + 2 * kv_width);
        let gain = (q_width as f32).sqrt().recip();
        let values: Vec<_> = stream.read(&v_proj)?.iter().map(|value| value * gain / DEVIATION).collect();
        let transposed = (0..hidden * q_width).map(|at| values[value_row(at % q_width) * hidden + at / q_width]);
        stream.write(&v_proj, &values)?;
        stream.write(&views[layer.output], &transposed.collect::<Vec<_>>())?;
        stream.run(Fill::constant(&views[layer.down], 0.0))?;
        [layer.q_norm, layer.k_norm]
            .into_iter()
            .try_for_each(|id| stream.run(Fill::constant(&views[id], SHARPNESS)))?;
    }
    Ok(())
}
