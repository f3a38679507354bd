//! Matrix products: `gemm` on the CPU, cuBLASLt on a GPU, both through the tuner. Hopper has a kernel for large ones.

mod tuning;

use tuning::{Sizes, Variant};

use super::hopper_matmul::{Kernel, Way};
use crate::cpu::{self, Strided};
use crate::cuda::blas::Product;
use crate::harness::{Case, Harness, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

/// The three products of a linear layer, whose weight is (out, in).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// `x Wᵀ`.
    Forward,
    /// The same in f32.
    Unrounded,
    /// `dy W`.
    InputGradient,
    /// `dyᵀ x`.
    WeightGradient,
    /// The same in the activations' type.
    Gram,
}

/// One product of a linear layer, with an optional term added on the way out.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    form: Form,
    a: &'a Tensor,
    b: &'a Tensor,
    add: Option<&'a Tensor>,
    /// What multiplies the product, and what the term.
    factors: [f32; 2],
    out: &'a Tensor,
}

impl<'a> Matmul<'a> {
    /// `out = x weightᵀ`.
    pub fn linear(x: &'a Tensor, weight: &'a Tensor, out: &'a Tensor) -> Self {
        Self { form: Form::Forward, a: x, b: weight, add: None, factors: [1.0; 2], out }
    }

    /// The same with `out` in f32, as for a router's logits, whose near ties rounding would decide.
    pub fn unrounded(x: &'a Tensor, weight: &'a Tensor, out: &'a Tensor) -> Self {
        Self { form: Form::Unrounded, ..Self::linear(x, weight, out) }
    }

    /// `d_x = d_out weight`.
    pub fn input_gradient(d_out: &'a Tensor, weight: &'a Tensor, d_x: &'a Tensor) -> Self {
        Self { form: Form::InputGradient, a: d_out, b: weight, add: None, factors: [1.0; 2], out: d_x }
    }

    /// `d_weight += d_outᵀ x`, in f32.
    pub fn weight_gradient(d_out: &'a Tensor, x: &'a Tensor, d_weight: &'a Tensor) -> Self {
        Self { form: Form::WeightGradient, a: d_out, b: x, add: Some(d_weight), factors: [1.0; 2], out: d_weight }
    }

    /// `out = xᵀ x`.
    pub fn gram(x: &'a Tensor, out: &'a Tensor) -> Self {
        Self { form: Form::Gram, ..Self::linear(x, x, out) }
    }

    /// `out = own * product + other * term`.
    pub fn mixed(self, own: f32, other: f32, term: &'a Tensor) -> Self {
        Self { factors: [own, other], ..self.plus(term) }
    }

    /// Multiplies the product by a constant.
    pub fn scaled(self, factor: f32) -> Self {
        Self { factors: [factor, self.factors[1]], ..self }
    }

    /// Adds `term`, such as the residual stream, to the product. It may be the output itself.
    pub fn plus(self, term: &'a Tensor) -> Self {
        Self { add: Some(term), ..self }
    }

    /// The layer's (tokens, inputs, outputs).
    fn sizes(&self) -> (usize, usize, usize) {
        match self.form {
            Form::Forward | Form::Unrounded => (self.a.rows(), self.a.cols(), self.b.rows()),
            Form::InputGradient | Form::WeightGradient | Form::Gram => (self.a.rows(), self.b.cols(), self.a.cols()),
        }
    }

    fn product(&self) -> Product<'a> {
        let Self { form, a, b, add, factors, out } = *self;
        Product {
            a: (a, matches!(form, Form::WeightGradient | Form::Gram)),
            b: (b, matches!(form, Form::Forward | Form::Unrounded)),
            add,
            factors,
            out,
            fp8: None,
        }
    }

    /// The same product in our own kernel, which neither scales it nor adds a term from elsewhere.
    fn kernel(&self) -> Option<Kernel<'a>> {
        let Self { form, a, b, add, factors, out } = *self;
        let way = match (form, add.map(|term| term.is_same_view(out))) {
            (Form::Forward, None) => Way::Store,
            (Form::Forward, Some(true)) => Way::Add,
            (Form::InputGradient, None) => Way::InputGradient,
            (Form::WeightGradient, Some(true)) => Way::WeightGradient,
            _ => return None,
        };
        (factors == [1.0; 2]).then(|| Kernel { a: a.into(), b: b.into(), way, out })
    }

    fn tuned(&self, stream: &Stream) -> Result<()> {
        let sizes = Sizes::of(self, stream);
        stream.charge_tuned_time(&sizes, self.sizes().0 as f64 / sizes.tokens as f64);
        stream.choose(sizes)?.map_or(Ok(()), |variant| self.run_as(variant, stream))
    }

    fn run_as(&self, variant: Variant, stream: &Stream) -> Result<()> {
        let product = self.product();
        let threads = match variant {
            Variant::Blas(algorithm) => {
                let queue = stream.gpu()?;
                return queue.gpu().blas()?.multiply(queue, &product, algorithm);
            }
            Variant::OneThread => gemm::Parallelism::None,
            Variant::AllThreads => gemm::Parallelism::Rayon(0),
        };
        let read =
            |(tensor, transposed)| if transposed { Strided::of(tensor).transposed() } else { Strided::of(tensor) };
        stream.threads(|| {
            if let Some(add) = self.add.filter(|add| add.address() != self.out.address()) {
                cpu::for_rows::<f32>(self.out, |i, out| out.copy_from_slice(add.row(i)));
            }
            // SAFETY: the tensors are alive, and the output is this operation's alone.
            unsafe {
                cpu::multiply_scaled(
                    Strided::of(self.out),
                    self.add.is_some(),
                    self.factors,
                    read(product.a),
                    read(product.b),
                    threads,
                )
            }
        })
    }
}

impl Form {
    /// The shapes of `a`, `b` and the output for a layer's (tokens, inputs, outputs).
    fn shapes(self, (tokens, inputs, outputs): (usize, usize, usize)) -> [(usize, usize); 3] {
        let x = (tokens, inputs);
        let weight = (outputs, inputs);
        let y = (tokens, outputs);
        match self {
            Self::Forward | Self::Unrounded => [x, weight, y],
            Self::InputGradient => [y, weight, x],
            Self::WeightGradient | Self::Gram => [y, x, weight],
        }
    }

    fn output_type(self, dtype: Dtype) -> Dtype {
        if matches!(self, Self::WeightGradient | Self::Unrounded) { Dtype::F32 } else { dtype }
    }
}

impl Op for Matmul<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        let [a, b, out] = self.form.shapes(self.sizes());
        self.a.expect("a product's left factor", a.0, a.1, dtype)?;
        self.b.expect("a product's right factor", b.0, b.1, dtype)?;
        self.out.expect("a product's result", out.0, out.1, self.form.output_type(dtype))?;
        self.add.map_or(Ok(()), |add| add.expect_like("the term added to a product", self.out))
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("a", self.a).read("b", self.b).read("add", self.add).write_over("out", self.out, "add")
    }

    fn cost(&self) -> OpCost {
        let (tokens, inputs, outputs) = self.sizes();
        OpCost::moving(self.operands().bytes()).multiplying(2 * tokens * inputs * outputs, 1.0)
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        self.tuned(stream)
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let has_run = self.kernel().map_or(Ok(false), |kernel| kernel.run_if_faster(stream))?;
        if has_run { Ok(()) } else { self.tuned(stream) }
    }
}

fn case(form: Form, sizes: (usize, usize, usize), residual: bool) -> Case {
    let (tokens, inputs, outputs) = sizes;
    let name = format!("matmul {form:?} {tokens} x {inputs} -> {outputs}{}", if residual { " + residual" } else { "" });
    Case::new(name, ROUNDED, move |harness: &Harness| {
        let [a, b, out] = form.shapes(sizes);
        let a = harness.random(a.0, a.1)?;
        let b = harness.random(b.0, b.1)?;
        let term = harness.random(out.0, out.1)?;
        let out = harness.random_as(out.0, out.1, form.output_type(harness.stream.dtype()), 4.0)?;
        let add = if form == Form::WeightGradient { Some(&out) } else { residual.then_some(&term) };
        let factors = if form == Form::Gram { [0.5, -9.0] } else { [1.0; 2] };
        harness.measure(Matmul { form, a: &a, b: &b, add, factors, out: &out })?;
        Ok(vec![out])
    })
}

pub(super) fn suite() -> Suite {
    let forms = [Form::Forward, Form::InputGradient, Form::WeightGradient];
    let mut checks: Vec<_> =
        forms.iter().flat_map(|&f| [case(f, (301, 136, 264), false), case(f, (1, 64, 72), false)]).collect();
    checks.extend([case(Form::Forward, (77, 520, 128), true), case(Form::Gram, (301, 136, 136), true)]);
    checks.extend([case(Form::Unrounded, (77, 520, 144), false), case(Form::Unrounded, (3, 64, 5), false)]);
    // A vocabulary need not be a multiple of anything.
    checks.extend([case(Form::Forward, (50, 64, 1001), false), case(Form::InputGradient, (50, 64, 1001), false)]);
    // Sums this long are for Hopper's own kernel.
    checks.extend([case(Form::Forward, (3, 2056, 72), false), case(Form::Forward, (3100, 2048, 4104), false)]);
    checks.extend([
        case(Form::InputGradient, (401, 776, 2056), false),
        case(Form::WeightGradient, (2101, 776, 456), false),
    ]);
    Suite { checks, benches: forms.map(|form| case(form, (8192, 4096, 24576), false)).into(), modules: vec![] }
}
