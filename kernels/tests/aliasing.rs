//! Which tensors an operation refuses as input and output together.

use dflash_kernels::ops::*;
use dflash_kernels::{DeviceId, DeviceOptions, Devices, Dtype, Stream};

fn stream() -> Stream {
    Devices::with_options(DeviceOptions::default()).open(DeviceId::Cpu(0)).unwrap().stream().unwrap()
}

#[test]
fn an_output_that_aliases_an_input_is_refused_and_left_unchanged() {
    let stream = stream();
    let values: Vec<_> = (0..32).map(|i| i as f32).collect();
    let whole = &stream.tensor(8, 4, &values).unwrap();
    let [x, shifted] = &[0..4, 3..7].map(|rows| whole.slice_rows(rows));
    let other = &stream.alloc(4, 4, Dtype::F32).unwrap();
    let weight = &stream.alloc(1, 4, Dtype::F32).unwrap();
    let indices = &stream.alloc(4, 1, Dtype::U32).unwrap();
    for (result, message) in [
        (stream.run(RmsNorm { x, weight, eps: 0.1, out: &x.clone() }), "RmsNorm writes `out`, which aliases `x`"),
        (stream.run(Matmul::linear(x, other, shifted)), "Matmul writes `out`, which aliases `a`"),
        (stream.run(Matmul::linear(other, other, shifted).plus(x)), "aliases `add`"),
        (stream.run(Matmul::linear(x, other, x).plus(x)), "aliases `a`"),
        (stream.run(Gather { table: whole, indices, out: x }), "aliases `table`"),
        (stream.run(SwiGlu { gate_up: x, out: &x.slice_cols(2..4) }), "aliases `gate_up`"),
        (stream.run(Rotary { x, head_dim: 4, weight: None, eps: 0.1, angles: other, out: shifted }), "aliases `x`"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert_eq!(stream.read(whole).unwrap(), values);
}

#[test]
fn in_place_forms_and_other_columns_of_one_matrix_are_allowed() {
    let stream = stream();
    let whole = &stream.tensor(2, 4, &[1f32, 2.0, 0.0, 0.0, 3.0, 4.0, 0.0, 0.0]).unwrap();
    let [left, right] = &whole.split([2, 2]);
    stream.run(Convert { x: left, out: right }).unwrap();
    stream.run(Matmul::linear(left, left, right).plus(right)).unwrap();
    assert_eq!(stream.read(right).unwrap(), [6.0, 13.0, 14.0, 29.0]);
}
