//! The formats that a matrix may be stored in, a file each. The tensors themselves decide which one applies.

use std::num::NonZeroUsize;
use std::ops::Range;

use dflash_kernels::{Dtype, Stream, Tensor};
use serde_json::Value;

use super::shard::StoredTensor;
use super::{Checkpoint, Quantisation};
use crate::Result;
use crate::keys::optional;

register!(FORMATS: Format = FORMAT in [
    float,
    fp8,
]);

/// Matrices of another type than the device's are converted this many elements at a time.
const PIECE: usize = 1 << 22;

/// A way to store a matrix.
struct Format {
    /// What messages call it.
    name: &'static str,
    /// The `quantization_config`s that mean it, each as those of `quant_method`, `quant_algo` and `format` that it has.
    declared_as: &'static [&'static [&'static str]],
    /// The matrix of a name and an (out, in) shape; `None` if it is not stored in this format.
    open: fn(&Checkpoint, &str, [usize; 2]) -> Result<Option<StoredMatrix>>,
}

/// A matrix of any format.
struct StoredMatrix {
    /// The values of some rows.
    dequantise: Box<dyn Fn(Range<usize>) -> Vec<f32>>,
    /// Set where its bytes can go as they are into a tensor of this type.
    verbatim: Option<(Dtype, StoredTensor)>,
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
    fn matrix(&self, name: &str, shape: [usize; 2]) -> Result<StoredMatrix> {
        FORMATS.iter().find_map(|format| (format.open)(self, name, shape).transpose()).unwrap_or_else(|| {
            let tensor = self.tensor(name)?;
            Err(tensor.fault(format!("is {:?}; use a checkpoint in {}", tensor.dtype(), supported())))
        })
    }

    /// Streams some rows of a matrix that has `height` rows into `to`.
    pub fn copy_rows(&self, name: &str, height: usize, rows: Range<usize>, to: &Tensor, stream: &Stream) -> Result<()> {
        let matrix = self.matrix(name, [height, to.cols()])?;
        if let Some((_, tensor)) = matrix.verbatim.filter(|(dtype, _)| *dtype == to.dtype()) {
            stream.write_bytes(to, tensor.row_bytes(rows))?;
            return Ok(stream.pace()?);
        }
        let step = (PIECE / to.cols()).max(1);
        for first in (0..rows.len()).step_by(step) {
            let end = rows.len().min(first + step);
            let values = (matrix.dequantise)(rows.start + first..rows.start + end);
            stream.write_floats(&to.slice_rows(first..end), &values)?;
            stream.pace()?;
        }
        Ok(())
    }
}
