//! Launches are checked against their kernels' signatures, in a dry run too.
#![allow(unsafe_code)]

use dflash_kernels::cuda::{Argument, Grid, Module};
use dflash_kernels::{DeviceId, DeviceOptions, Devices, Dtype, GpuModel, Tensor};

const SOURCE: &str = r#"
    extern "C" __global__ void __launch_bounds__(32)
    plain(Rows<const bf16> x, i64 cols, float eps, Rows<float> out) {}
    #define SOME Rows<const bf16> x, i64 cols
    extern "C" __global__ void with_macro(SOME, float eps) {}
    extern "C" __global__ void raw(const float* __restrict__ x, int cols) {}"#;

fn launch(function: &'static str, args: &[&dyn Argument]) -> Result<(), String> {
    let mut options = DeviceOptions::default();
    options.simulated = Some((1, GpuModel::ALL[0]));
    let stream = Devices::with_options(options).open(DeviceId::Cuda(0)).unwrap().dry_run("test").unwrap();
    // SAFETY: a dry run launches nothing.
    unsafe { stream.launch(&Module::new("test", SOURCE), function, Grid::line(1, 32), args) }.map_err(|e| e.to_string())
}

#[test]
fn arguments_of_another_number_order_or_type_are_refused() {
    let [x, out] = &[Dtype::Bf16, Dtype::F32].map(|dtype| Tensor::phantom(2, 8, dtype));
    assert_eq!(launch("plain", &[x, &8usize, &0.1f32, out]), Ok(()));
    assert_eq!(launch("plain", &[x, &8usize, &0.1f32, &None::<&Tensor>]), Ok(()));
    let wrong: [(&[&dyn Argument], _); _] = [
        (&[x, &8usize, out], "takes 4 arguments and was given 3"),
        (&[x, &0.1f32, &8usize, out], "`i64 cols` was given Float"),
        (&[out, &8usize, &0.1f32, x], "`Rows<const bf16> x` was given 2 x 8 F32"),
        (&[x, x, &0.1f32, out], "`i64 cols` was given 2 x 8 Bf16"),
    ];
    for (args, message) in wrong {
        let error = launch("plain", args).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn macros_and_plain_c_types_are_taken() {
    let x = &Tensor::phantom(2, 8, Dtype::F32);
    assert_eq!(launch("with_macro", &[x, &8usize, &0.1f32]), Ok(()));
    assert_eq!(launch("raw", &[x, &8usize]), Ok(()));
}
