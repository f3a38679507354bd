//! An embedding that is trained, and so kept in f32.

use crate::cuda::{Grid, Module};
use crate::harness::{Case, ROUNDED, Suite};
use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor, cpu};

/// `out[i] = table[tokens[i]]`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Embed<'a> {
    /// An f32 row per token.
    pub table: &'a Tensor,
    /// One column of token ids inside the vocabulary.
    pub tokens: &'a Tensor,
    /// Activations.
    pub out: &'a Tensor,
}

/// `table[tokens[i]] += out[i]`, for an [`Embed`] whose tensors are the gradients.
#[derive(Clone, Copy)]
pub struct EmbedBackward<'a>(Embed<'a>);

impl<'a> Embed<'a> {
    /// Looks the tokens up.
    pub fn new(table: &'a Tensor, tokens: &'a Tensor, out: &'a Tensor) -> Self {
        Self { table, tokens, out }
    }
}

impl<'a> EmbedBackward<'a> {
    /// Adds to `d_table`.
    pub fn new(d_table: &'a Tensor, tokens: &'a Tensor, d_out: &'a Tensor) -> Self {
        Self(Embed::new(d_table, tokens, d_out))
    }
}

fn module() -> Module {
    Module::new("embed", include_str!("embed.cu"))
}

impl Op for Embed<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.table.expect("the embedding", self.table.rows(), self.out.cols(), Dtype::F32)?;
        self.tokens.expect("the tokens embedded", self.out.rows(), 1, Dtype::U32)?;
        self.out.expect("the tokens' embeddings", self.out.rows(), self.out.cols(), dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().read("table", self.table).read("tokens", self.tokens).write("out", self.out)
    }

    fn cost(&self) -> OpCost {
        OpCost::moving(self.out.bytes() + Dtype::F32.bytes(self.out.rows(), self.out.cols()))
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Self { table, tokens, out } = *self;
        stream.threads(|| {
            cpu::for_rows::<f32>(out, |i, out| out.copy_from_slice(table.row(tokens.row::<u32>(i)[0] as usize)));
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Self { table, tokens, out } = *self;
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe { stream.launch(&module(), "embed", Grid::line(out.rows(), 128), &[table, tokens, out, &out.cols()]) }
    }
}

impl Op for EmbedBackward<'_> {
    fn validate(&self, dtype: Dtype) -> Result<()> {
        self.0.validate(dtype)
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().update("d_table", self.0.table).read("tokens", self.0.tokens).read("d_out", self.0.out)
    }

    fn cost(&self) -> OpCost {
        self.0.cost()
    }

    fn cpu(&self, stream: &Stream) -> Result<()> {
        let Embed { table, tokens, out } = self.0;
        // One after another, since tokens repeat.
        stream.threads(|| {
            for i in 0..out.rows() {
                // SAFETY: the gradient is this operation's alone.
                cpu::add_scaled(unsafe { table.row_mut(tokens.row::<u32>(i)[0] as usize) }, 1.0, out.row(i));
            }
        })
    }

    fn cuda(&self, stream: &Stream) -> Result<()> {
        let Embed { table, tokens, out } = self.0;
        // SAFETY: the shapes were validated, and tokens lie inside the vocabulary.
        unsafe { stream.launch(&module(), "backward", Grid::line(out.rows(), 128), &[out, tokens, table, &out.cols()]) }
    }
}

pub(super) fn suite() -> Suite {
    let case = Case::new("embed", ROUNDED, |harness| {
        let table = harness.random_as(31, 200, Dtype::F32, 1.0)?;
        let tokens = &harness.column((0..90).map(|i| i * i % 31))?;
        let out = harness.output(90, 200)?;
        harness.stream.run(Embed::new(&table, tokens, &out))?;
        harness.stream.run(EmbedBackward::new(&table, tokens, &harness.random(90, 200)?))?;
        Ok(vec![out, table])
    });
    Suite { checks: vec![case], benches: vec![], modules: vec![module()] }
}
