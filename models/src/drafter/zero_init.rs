//! A start at which the layers add nothing to the slots, and the drafts are unsure.

use dflash_kernels::ops::Fill;
use dflash_kernels::{Stream, Tensor};

use super::DrafterSpec;
use super::spec::Structure;
use crate::Result;
use crate::model::TargetModel;

/// Of the target's final norm. At its full size the first drafts are sure and wrong.
const CONFIDENCE: f32 = 0.3;

/// Clears the output projections in a flat row of noise, and sets the final norm.
pub(super) fn arrange(spec: &DrafterSpec, target: &TargetModel, flat: &Tensor, stream: &Stream) -> Result<()> {
    let Structure { table, backbone, .. } = spec.structure();
    let views = table.views(flat);
    // A plugin does not say where its target's final norm is.
    let final_norm = target.origin().1.is_none().then(|| target.final_norm(stream)).transpose()?;
    for id in backbone.layers.iter().flat_map(|layer| [layer.output, layer.down]) {
        stream.run(Fill::constant(&views[id], 0.0))?;
    }
    if stream.is_dry_run() {
        return Ok(());
    }
    let final_norm = final_norm.map_or(Ok(vec![1.0; spec.shape.hidden]), |norm| stream.read(&norm.weight))?;
    let confidence = CONFIDENCE * target.spec.logits.scale;
    Ok(stream.write(&views[backbone.norm], &final_norm.iter().map(|weight| weight * confidence).collect::<Vec<_>>())?)
}
