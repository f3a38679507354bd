//! A kernel's parameters as its source declares them, against which every launch is checked.
//!
//! The driver knows only their sizes. The source also has their types, and can be read without a GPU.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use regex::Regex;

use super::{Argument, ArgumentKind, Module};
use crate::{Dtype, Error, Result};

/// A declaration's name and parameter list.
static DECLARATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(([^()/#]*)\)").expect("it is valid")
});

/// Each parameter's declaration, such as `Rows<const bf16> x`.
/// A test of an argument.
type Accepts = fn(&dyn Argument) -> bool;
/// Each parameter's declaration, and what it takes.
type Signature = Vec<(&'static str, Accepts)>;

/// The declarations of a kernel, of which `#if` may leave several. Those with a macro for some parameters are left out.
fn signatures(source: &'static str, function: &'static str) -> Arc<[Signature]> {
    type Key = (usize, usize, &'static str);
    static PARSED: LazyLock<RwLock<HashMap<Key, Arc<[Signature]>>>> = LazyLock::new(RwLock::default);
    let key = (source.as_ptr() as usize, source.len(), function);
    if let Some(known) = PARSED.read().get(&key) {
        return known.clone();
    }
    let declarations = DECLARATION.captures_iter(source).map(|found| found.extract().1);
    let lists = declarations.filter(|[name, _]| *name == function).map(|[_, list]| list.split(',').map(str::trim));
    let is_whole = |parameter: &str| {
        parameter.contains([' ', '*', '>']) && parameter.matches('<').count() == parameter.matches('>').count()
    };
    let parsed: Arc<[_]> = lists
        .filter(|list| list.clone().all(is_whole))
        .map(|list| list.map(|text| (text, accepts(text))).collect())
        .collect();
    PARSED.write().insert(key, parsed.clone());
    parsed
}

fn is_tensor_of(argument: &dyn Argument, is_element: fn(Dtype) -> bool) -> bool {
    argument.kind() == ArgumentKind::Tensor && argument.tensor().is_none_or(|tensor| is_element(tensor.dtype()))
}

/// What a parameter takes. A type that is not known here takes anything.
fn accepts(parameter: &str) -> Accepts {
    let words = parameter.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|w| !["", "const"].contains(w));
    match words.collect::<Vec<_>>()[..] {
        _ if parameter.contains('*') => |given| given.kind() != ArgumentKind::Float,
        ["Rows", "bf16", _] => |given| is_tensor_of(given, |dtype| dtype == Dtype::Bf16),
        ["Rows", "float", _] => |given| is_tensor_of(given, |dtype| dtype == Dtype::F32),
        ["Rows", "u32" | "int" | "uint2" | "int4", _] => |given| is_tensor_of(given, |dtype| dtype.size() == 4),
        ["Rows", "unsigned", "char", _] => |given| is_tensor_of(given, |dtype| dtype.size() == 1),
        ["Rows", ..] => |given| is_tensor_of(given, |_| true),
        ["Floats", _] => |given| is_tensor_of(given, |dtype| matches!(dtype, Dtype::F32 | Dtype::Bf16)),
        ["i64" | "u64" | "u32" | "int", _] => |given| given.kind() == ArgumentKind::Integer,
        ["float", _] => |given| given.kind() == ArgumentKind::Float,
        ["MAP", _] => |given| given.kind() == ArgumentKind::TensorMap,
        _ => |_| true,
    }
}

fn mismatch(signature: &Signature, args: &[&dyn Argument]) -> Option<String> {
    if signature.len() != args.len() {
        return Some(format!("it takes {} arguments and was given {}", signature.len(), args.len()));
    }
    let mut checked = signature.iter().zip(args).filter(|(_, given)| given.kind() != ArgumentKind::Other);
    let ((parameter, _), argument) = checked.find(|((_, accepts), given)| !accepts(**given))?;
    let given = argument.tensor().map_or_else(|| format!("{:?}", argument.kind()), |tensor| format!("{tensor:?}"));
    Some(format!("`{parameter}` was given {given}"))
}

impl Module {
    /// Refuses arguments whose number or types are not those of the kernel's parameters.
    pub(crate) fn check_launch(&self, function: &'static str, args: &[&dyn Argument]) -> Result<()> {
        let faults: Option<Vec<_>> =
            signatures(self.source, function).iter().map(|signature| mismatch(signature, args)).collect();
        match faults.as_deref() {
            Some([fault, ..]) => Err(Error::Unsupported(format!("cannot launch {function} of {self}: {fault}"))),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_kernel_of_ours_escapes_the_check() {
        for module in crate::ops::suites().into_iter().flat_map(|suite| suite.modules) {
            let names: Vec<_> =
                DECLARATION.captures_iter(module.source).map(|found| found.extract::<2>().1[0]).collect();
            assert_eq!(names.len(), module.source.matches("__global__").count(), "{module}");
            assert!(names.iter().all(|name| signatures(module.source, name).len() == 1), "{module}");
        }
    }
}
