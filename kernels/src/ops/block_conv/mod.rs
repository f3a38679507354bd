//! DFlash2's causal convolution along a block, forward and backward.

use crate::cuda::{Argument, Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, Operands, Result, Stream, Tensor, cpu};

const THREADS: usize = 128;
/// The slots that a thread takes.
const STRETCH: usize = 32;

/// What is convolved, and with what. Tap `t` of slot `k` multiplies slot `k - t`, which before slot 0 is zero.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// A row per slot, block after block.
    pub x: &'a Tensor,
    /// One column: each row's place in its block.
    pub slots: &'a Tensor,
    /// An f32 row per tap, with a value for each channel.
    pub base: &'a Tensor,
    /// What each slot adds to that: tap after tap, a value for each group of channels.
    pub dynamic: &'a Tensor,
}

/// `out = convolution + add`.
#[derive(Clone, Copy)]
pub struct BlockConv<'a> {
    /// Its terms.
    pub of: Convolution<'a>,
    /// The residual stream, which may be `out`.
    pub add: Option<&'a Tensor>,
    /// Like `x`, and no part of it.
    pub out: &'a Tensor,
}

/// The gradients of [`BlockConv`], in tensors that are none of its inputs.
#[derive(Clone, Copy)]
pub struct BlockConvBackward<'a> {
    /// The forward pass's terms.
    pub of: Convolution<'a>,
    /// The gradient of its output.
    pub d_out: &'a Tensor,
    /// Receives that of `x`.
    pub d_x: &'a Tensor,
    /// That of `base` is added to this.
    pub d_base: &'a Tensor,
    /// Receives that of `dynamic`.
    pub d_dynamic: &'a Tensor,
}

fn module(group: usize) -> Module {
    let module = Module::new("block_conv", include_str!("block_conv.cu"));
    module.define("GROUP", group).define("THREADS", THREADS).define("STRETCH", STRETCH)
}

impl Convolution<'_> {
    /// The slot itself, and the one before.
    pub const TAPS: usize = 2;

    fn groups(&self) -> usize {
        (self.dynamic.cols() / Self::TAPS).max(1)
    }

    /// The channels in a group.
    fn group(&self) -> usize {
        self.x.cols() / self.groups()
    }

    fn validate(&self, dtype: Dtype) -> Result<()> {
        let rows = self.x.rows();
        let cols = self.group() * self.groups();
        self.x.expect("a convolution's input", rows, cols, dtype)?;
        self.slots.expect("the slots' places", rows, 1, Dtype::U32)?;
        self.base.expect("a convolution's base kernel", Self::TAPS, cols, Dtype::F32)?;
        self.dynamic.expect("a convolution's dynamic kernel", rows, Self::TAPS * self.groups(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .read("x", self.x)
            .read("slots", self.slots)
            .read("base", self.base)
            .read("dynamic", self.dynamic)
    }

    /// Whether this tap of this row reaches a slot.
    fn reaches(&self, tap: usize, row: usize) -> bool {
        row < self.x.rows() && self.slots.row::<u32>(row)[0] as usize >= tap
    }

    /// `sum += tap * values`.
    #[inline(always)]
    fn add(&self, sum: &mut [f32], tap: usize, row: usize, values: &[f32]) {
        let group = self.group();
        let own = &self.dynamic.row::<f32>(row)[tap * self.groups()..];
        let inputs = values.chunks(group).zip(self.base.row::<f32>(tap).chunks(group));
        for ((sum, own), (values, base)) in sum.chunks_mut(group).zip(own).zip(inputs) {
            sum.iter_mut().zip(values.iter().zip(base)).for_each(|(sum, (value, base))| *sum += (base + own) * value);
        }
    }

    /// # Safety
    /// `more` must be the kernel's other parameters, and everything must have been validated.
    unsafe fn launch(&self, function: &'static str, more: &[&dyn Argument], stream: &Stream) -> Result<()> {
        let Self { x, slots, base, dynamic } = *self;
        let rows = self.x.rows();
        let cols = self.x.cols();
        super::require_head("conv_group_size", self.group(), &[8, 16, 32, 64, 128, 256])?;
        // A few blocks, as in decoding, are done sooner with a thread for each slot.
        let stretch = if function == "forward" && rows <= 16 * STRETCH { 1 } else { STRETCH };
        let grid = Grid { blocks: [rows.div_ceil(stretch), cols.div_ceil(THREADS * 8)], threads: THREADS, shared: 0 };
        let args: [&dyn Argument; _] = [x, slots, base, dynamic, &rows, &cols];
        // SAFETY: passed on to the caller.
        unsafe { stream.launch(&module(self.group()), function, grid, &[&args[..], more].concat()) }
    }
}

impl Op for BlockConv<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.of.validate(dtype)?;
        self.add.into_iter().chain([self.out]).try_for_each(|t| t.expect_like("a convolution's output", self.of.x))
    }

    fn operands(&self) -> Operands<'_> {
        self.of.operands().read("add", self.add).write_over("out", self.out, "add")
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { of, add, out } = *self;
        let address = self.out.address();
        stream.threads(|| {
            cpu::for_rows(out, |row, out: &mut [f32]| {
                match add {
                    None => out.fill(0.0),
                    Some(add) if add.address() != address => out.copy_from_slice(add.row(row)),
                    Some(_) => {}
                }
                for tap in (0..Convolution::TAPS).filter(|&tap| of.reaches(tap, row)) {
                    of.add(out, tap, row, of.x.row(row - tap));
                }
            });
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the shapes were validated.
        unsafe { self.of.launch("forward", &[&self.add, self.out], stream) }
    }
}

impl Op for BlockConvBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        BlockConv { of: self.of, add: Some(self.d_out), out: self.d_x }.validate(dtype)?;
        self.d_base.expect_like("the gradient of a base kernel", self.of.base)?;
        self.d_dynamic.expect_like("the gradient of a dynamic kernel", self.of.dynamic)
    }

    fn operands(&self) -> Operands<'_> {
        self.of
            .operands()
            .read("d_out", self.d_out)
            .write("d_x", self.d_x)
            .update("d_base", self.d_base)
            .write("d_dynamic", self.d_dynamic)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { of, d_out, d_x, d_base, d_dynamic } = *self;
        stream.threads(|| {
            cpu::for_rows(d_x, |row, d_x: &mut [f32]| {
                d_x.fill(0.0);
                for tap in (0..Convolution::TAPS).filter(|&tap| of.reaches(tap, row + tap)) {
                    of.add(d_x, tap, row + tap, d_out.row(row + tap));
                }
            });
            for tap in 0..Convolution::TAPS {
                let d_own = d_dynamic.slice_cols(tap * of.groups()..(tap + 1) * of.groups());
                cpu::for_rows_summing(&d_own, &d_base.slice_rows(tap..tap + 1), |row, d_own, d_base| {
                    if !of.reaches(tap, row) {
                        return d_own.fill(0.0);
                    }
                    let d = d_out.row::<f32>(row);
                    let x = of.x.row::<f32>(row - tap);
                    d_base.iter_mut().zip(d.iter().zip(x)).for_each(|(sum, (d, x))| *sum += d * x);
                    let groups = d.chunks(of.group()).zip(x.chunks(of.group()));
                    d_own.iter_mut().zip(groups).for_each(|(d_own, (d, x))| *d_own = cpu::dot(d, x));
                });
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the shapes were validated.
        unsafe { self.of.launch("backward", &[self.d_out, self.d_x, self.d_base, self.d_dynamic], stream) }
    }
}

fn case(rows: usize, cols: usize, group: usize, block_size: usize, is_backward: bool) -> Case {
    let name = format!("block_conv{} {rows} x {cols}, groups of {group}", if is_backward { " backward" } else { "" });
    Case::new(name, ROUNDED, move |harness| {
        let width = Convolution::TAPS * cols / group;
        let kernel = || harness.random_as(2, cols, Dtype::F32, 1.0);
        let x = &harness.random(rows, cols)?;
        let slots = &harness.column((0..rows).map(|row| row % block_size))?;
        let of = Convolution { x, slots, base: &kernel()?, dynamic: &harness.random(rows, width)? };
        let other = &harness.random(rows, cols)?;
        let out = &harness.output(rows, cols)?;
        let d_base = &kernel()?;
        let d_dynamic = &harness.output(rows, width)?;
        if !is_backward {
            harness.measure(BlockConv { of, add: (group == 16).then_some(other), out })?;
            return Ok(vec![out.clone()]);
        }
        harness.measure(BlockConvBackward { of, d_out: other, d_x: out, d_base, d_dynamic })?;
        Ok([out, d_base, d_dynamic].map(Tensor::clone).into())
    })
}

pub(super) fn suite() -> Suite {
    Suite {
        checks: [false, true]
            .into_iter()
            .flat_map(|is| [case(75, 1072, 16, 5, is), case(33, 64, 32, 16, is)])
            .collect(),
        benches: [false, true].map(|is| case(8192, 4096, 16, 16, is)).into(),
        modules: vec![module(16)],
    }
}
