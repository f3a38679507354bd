//! The formats that a matrix may be stored in, a file each. The tensors themselves decide which one applies.

use std::num::NonZeroUsize;
use std::ops::Range;

use dflash_kernels::Dtype;
use dflash_kernels::ops::FourBit;
use serde_json::{Value, json};

use super::declared::Declared;
use super::shard::StoredTensor;
use super::{Checkpoint, Quantisation};
use crate::Result;
use crate::keys::{only, optional};

mod grid;
mod integers;

register!(FORMATS: Format = FORMAT in [
    awq,
    float,
    fp4,
    fp8,
    gptq,
    int,
]);

/// A way to store a matrix.
struct Format {
    /// What messages call it.
    name: &'static str,
    /// The `quantization_config`s that mean it, each as its `quant_method` and then its `quant_algo` or `format`.
    declared_as: &'static [&'static [&'static str]],
    /// The matrix of a name and a shape, (out, in) or for a stack (count, out, in); `None` if it is stored otherwise.
    open: fn(&Checkpoint, &str, &[usize]) -> Result<Option<StoredMatrix>>,
}

/// Declarations that leave each tensor its own format.
const MIXED: [&[&str]; 2] = [&["modelopt", "MIXED_PRECISION"], &["compressed-tensors", "mixed-precision"]];

/// A matrix of any format. The rows of a stack are numbered through.
pub(super) struct StoredMatrix {
    /// The values of some rows.
    pub(super) dequantise: Box<dyn Fn(Range<usize>) -> Vec<f32> + Sync>,
    /// Set where its bytes can go as they are into a tensor of this type.
    pub(super) verbatim: Option<(Dtype, StoredTensor)>,
    /// Set where it can be kept in 4 bits.
    pub(super) four_bit: Option<FourBitRows>,
}

/// Packs the row of this number times a factor, given its row in a table of groups.
type Packer = Box<dyn Fn(usize, f32, usize, &mut [u32]) + Sync>;

/// A stored matrix as rows of 4 bits.
pub(super) struct FourBitRows {
    pub(super) format: FourBit,
    /// Each column's group, in a matrix of integers.
    pub(super) group_of: Vec<u32>,
    pub(super) pack: Packer,
}

impl StoredMatrix {
    /// The matrix whose rows `row` gives one by one.
    fn by_rows(row: impl Fn(usize) -> Vec<f32> + Sync + 'static) -> Self {
        let dequantise = move |rows: Range<usize>| rows.map(&row).collect::<Vec<_>>().concat();
        Self { dequantise: Box::new(dequantise), verbatim: None, four_bit: None }
    }

    /// The same with each row changed by `change`, which is given its number.
    pub(super) fn changed(self, change: impl Fn(usize, &mut [f32]) + Sync + 'static) -> Self {
        Self::by_rows(move |row| {
            let mut values = (self.dequantise)(row..row + 1);
            change(row, &mut values);
            values
        })
    }
}

fn supported() -> String {
    FORMATS.iter().map(|format| format.name).collect::<Vec<_>>().join("; ")
}

/// The name of another tensor of the module that has this weight.
fn beside(weight: &str, other: &str) -> String {
    format!("{}{other}", weight.strip_suffix("weight").unwrap_or(weight))
}

/// Reads a `quantization_config`, which may be null, and refuses one that declares no known format.
pub(crate) fn read_quantisation(keys: &Value) -> Result<Quantisation, String> {
    let algorithm = keys["quant_algo"].as_str();
    let maker = keys["quant_method"].as_str().or(algorithm.map(|_| "modelopt"));
    let form = algorithm.or(keys["format"].as_str().filter(|_| maker == Some("compressed-tensors")));
    let method: Vec<_> = maker.into_iter().chain(form).collect();
    let mut known = FORMATS.iter().flat_map(|format| format.declared_as).chain(&MIXED);
    if !keys.is_null() && !known.any(|known| *known == method) {
        let method = method.join(", ");
        return Err(format!(
            "the checkpoint is quantised ({method}), which is not supported; these are: {}",
            supported()
        ));
    }
    // Rotations change the activations, and sparse formats the bytes.
    if keys["transform_config"].as_object().is_some_and(|transforms| !transforms.is_empty()) {
        return Err("quantization_config's transform_config is not supported".into());
    }
    only(&keys["sparsity_config"], json!({"format": "dense"})).map_err(|fault| format!("sparsity_config: {fault}"))?;
    let groups = keys["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut block: Option<[NonZeroUsize; 2]> = optional(keys, "weight_block_size")?;
    for group in groups {
        block = block.or(optional(&group["weights"], "block_structure")?);
    }
    if maker == Some("awq") {
        awq::check(keys)?;
    }
    let gptq_zero_offset = (maker == Some("gptq")).then(|| gptq::zero_offset(keys)).transpose()?;
    Ok(Quantisation {
        block: block.map(|block| block.map(usize::from)),
        gptq_zero_offset,
        four_bit: Declared::read(keys).map(Into::into),
    })
}

impl Checkpoint {
    /// Whether it has the matrix of this name, which some formats store under another.
    pub(super) fn has_matrix(&self, name: &str) -> bool {
        self.has(name) || self.has(&format!("{name}_packed")) || self.has(&beside(name, "qweight"))
    }

    pub(super) fn matrix(&self, name: &str, shape: &[usize]) -> Result<StoredMatrix> {
        // What an adapter has trained whole is plain, whatever its base holds.
        let is_replaced = self.adapter.as_ref().is_some_and(|adapter| adapter.replacement(name).is_some());
        let formats = if is_replaced { &[float::FORMAT] } else { FORMATS };
        let found = formats.iter().find_map(|format| (format.open)(self, name, shape).transpose());
        let mut matrix = found.unwrap_or_else(|| {
            let tensor = self.tensor(name)?;
            Err(tensor.fault(format!(
                "is {:?}, and without the scales of a known format: {}",
                tensor.dtype(),
                supported()
            )))
        })?;
        // modelopt's smoothing multiplies the inputs.
        let smoothing = beside(name, "pre_quant_scale");
        if self.has(&smoothing) {
            let factors = self.read(&smoothing, &shape[shape.len() - 1..])?;
            matrix = matrix.changed(move |_, row| row.iter_mut().zip(&factors).for_each(|(value, by)| *value *= by));
        }
        match self.adapter.as_ref().and_then(|adapter| adapter.update(name)) {
            Some(update) => update.apply(matrix, shape),
            None => Ok(matrix),
        }
    }
}
