//! A start at which the drafter already works as a poor one: attention carries the target's last tap, and the anchor's
//! embedding, to the LM head in the basis that they came in. From plain noise it has to find that path first.

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::DrafterSpec;
use super::parameters::DEVIATION;
use super::spec::Structure;
use crate::model::TargetModel;
use crate::{Result, Shape};

/// Of queries and keys, so that attention is not a plain mean over the context.
const SHARPNESS: f32 = 2.0;

/// Rearranges a flat row of noise.
pub(super) fn arrange(spec: &DrafterSpec, target: &TargetModel, flat: &Tensor, stream: &Stream) -> Result<()> {
    let Structure { table, backbone, .. } = spec.structure();
    let views = table.views(flat);
    let Shape { hidden, head_dim, .. } = spec.shape;
    let (q_width, kv_width) = spec.shape.attention_widths();
    super::zero_init::arrange(spec, target, flat, stream)?;
    let fc = &views[backbone.fc];
    stream.run(Fill::constant(fc, 0.0))?;
    if stream.is_dry_run() {
        return Ok(());
    }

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
        [layer.q_norm, layer.k_norm]
            .into_iter()
            .try_for_each(|id| stream.run(Fill::constant(&views[id], SHARPNESS)))?;
    }
    Ok(())
}
