//! The formats that a matrix may be stored in, a file each. The tensors themselves decide which one applies.

use std::num::NonZeroUsize;
use std::ops::Range;

use dflash_kernels::Dtype;
use serde_json::Value;

use super::shard::StoredTensor;
use super::{Checkpoint, Quantisation};
use crate::Result;
use crate::keys::optional;

register!(FORMATS: Format = FORMAT in [
    float,
    fp8,
    mxfp4,
]);

/// A way to store a matrix.
struct Format {
    /// What messages call it.
    name: &'static str,
    /// The `quantization_config`s that mean it, each as those of `quant_method`, `quant_algo` and `format` that it has.
    declared_as: &'static [&'static [&'static str]],
    /// The matrix of a name and a shape, (out, in) or for a stack (count, out, in); `None` if it is stored otherwise.
    open: fn(&Checkpoint, &str, &[usize]) -> Result<Option<StoredMatrix>>,
}

/// A matrix of any format. The rows of a stack are numbered through.
pub(super) struct StoredMatrix {
    /// The values of some rows.
    pub(super) dequantise: Box<dyn Fn(Range<usize>) -> Vec<f32> + Sync>,
    /// Set where its bytes can go as they are into a tensor of this type.
    pub(super) verbatim: Option<(Dtype, StoredTensor)>,
}

fn supported() -> String {
    FORMATS.iter().map(|format| format.name).collect::<Vec<_>>().join(", or ")
}

/// Reads a `quantization_config`, which may be null, and refuses one that declares no known format.
pub(crate) fn read_quantisation(keys: &Value) -> Result<Quantisation, String> {
    let method: Vec<_> = ["quant_method", "quant_algo", "format"].iter().filter_map(|key| keys[key].as_str()).collect();
    if !keys.is_null() && !FORMATS.iter().any(|format| format.declared_as.contains(&&method[..])) {
        let method = method.join(", ");
        return Err(format!(
            "the checkpoint is quantised ({method}), which is not supported; use it in {}",
            supported()
        ));
    }
    let group = keys["config_groups"].as_object().and_then(|groups| groups.values().next()).unwrap_or(&Value::Null);
    let block: Option<[NonZeroUsize; 2]> =
        optional(keys, "weight_block_size")?.or(optional(&group["weights"], "block_structure")?);
    Ok(Quantisation { block: block.map(|block| block.map(usize::from)) })
}

impl Checkpoint {
    pub(super) fn matrix(&self, name: &str, shape: &[usize]) -> Result<StoredMatrix> {
        FORMATS.iter().find_map(|format| (format.open)(self, name, shape).transpose()).unwrap_or_else(|| {
            let tensor = self.tensor(name)?;
            Err(tensor.fault(format!("is {:?}; use a checkpoint in {}", tensor.dtype(), supported())))
        })
    }
}
