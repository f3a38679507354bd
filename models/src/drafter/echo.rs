//! A start at which the drafter already works as a poor one: attention carries the target's last tap, and the anchor's
//! embedding, to the head in the basis that they came in. From plain noise it has to find that path first.

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::DrafterConfig;
use super::parameters::Tensors;
use super::start::DEVIATION;
use crate::Result;
use crate::target::TargetModel;

/// Of the target's final norm. At its full size the first guesses are sure and wrong.
const CONFIDENCE: f32 = 0.3;
/// Of queries and keys, so that attention is not a plain mean over the context.
const SHARPNESS: f32 = 2.0;

/// Rearranges a flat row of noise.
pub(super) fn arrange(config: &DrafterConfig, target: &TargetModel, flat: &Tensor, stream: &Stream) -> Result<()> {
    let (Tensors { fc, layers, norm, .. }, shape) = (Tensors::over(config, flat, flat), config.shape);
    let (hidden, (wide, narrow)) = (shape.hidden, shape.attention_widths());
    // A plugin does not say where its target's final norm is.
    let final_norm = target.origin().1.is_none().then(|| target.final_norm(stream)).transpose()?;
    stream.run(Fill::constant(&fc, 0.0))?;
    if stream.is_dry_run() {
        return Ok(());
    }
    let final_norm = final_norm.map_or(Ok(vec![1.0; hidden]), |weight| stream.read(&weight))?;
    stream.write(&norm, &final_norm.iter().map(|weight| weight * CONFIDENCE).collect::<Vec<_>>())?;

    // Each row is as long as one of noise over a single tap.
    let mut diagonal = vec![0.0; hidden * hidden];
    diagonal.iter_mut().step_by(hidden + 1).for_each(|value| *value = DEVIATION * (hidden as f32).sqrt());
    stream.write(&fc.slice_cols(fc.cols() - hidden..fc.cols()), &diagonal)?;

    let value_row = |input: usize| input / (shape.head_dim * wide / narrow) * shape.head_dim + input % shape.head_dim;
    for layer in layers {
        // Each head's part of `o_proj` is the transpose of its `v_proj`, at a size at which together they keep, on
        // average, what they are given.
        let (v_proj, gain) = (layer.qkv.slice_rows(wide + narrow..wide + 2 * narrow), (wide as f32).sqrt().recip());
        let values: Vec<_> = stream.read(&v_proj)?.iter().map(|value| value * gain / DEVIATION).collect();
        let output: Vec<_> = (0..hidden * wide).map(|at| values[value_row(at % wide) * hidden + at / wide]).collect();
        stream.write(&v_proj, &values)?;
        stream.write(&layer.output, &output)?;
        stream.run(Fill::constant(&layer.down, 0.0))?;
        [&layer.q_norm, &layer.k_norm].into_iter().try_for_each(|norm| stream.run(Fill::constant(norm, SHARPNESS)))?;
    }
    Ok(())
}
