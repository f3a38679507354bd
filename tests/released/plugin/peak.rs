//! A tuned kernel: the largest magnitude in each row. The tuner picks how many lanes share a row.

use dflash_flow::kernels::cuda::{Grid, Module};
use dflash_flow::kernels::ops::Fill;
use dflash_flow::kernels::tuner::{Scratch, Tunable, bucket};
use dflash_flow::kernels::{Device, Dtype, Result, Stream, Tensor};

struct Peak {
    rows: usize,
    cols: usize,
}

impl Tunable for Peak {
    const KERNEL: &'static str = "peak";
    const SOURCE: &'static str = r#"
        extern "C" __global__ void peak(Rows<const bf16> x, i64 cols, Rows<float> out) {
            float most = 0.f;
            for (int col = threadIdx.x; col < cols; col += blockDim.x) most = fmaxf(most, fabsf(widen(x[blockIdx.x][col])));
            most = block_max(most);
            if (threadIdx.x == 0) *out[blockIdx.x] = most;
        }"#;
    type Candidate = usize;

    fn key(&self) -> String {
        format!("{} x {}", self.rows, self.cols)
    }

    fn candidates(&self, _: &Device) -> Result<Vec<usize>> {
        Ok(vec![32, 128, 512])
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        let x = stream.alloc(self.rows, self.cols, stream.dtype())?;
        stream.run(Fill::normal(&x, 0, 1.0))?;
        Ok(Scratch { inputs: vec![x], output: stream.alloc(self.rows, 1, Dtype::F32)? })
    }

    fn run(&self, &lanes: &usize, Scratch { inputs, output }: &Scratch, stream: &Stream) -> Result<()> {
        let x = &inputs[0];
        if stream.device().is_gpu() {
            let (module, grid) = (Module::new(Self::KERNEL, Self::SOURCE), Grid::line(x.rows(), lanes));
            // SAFETY: a block reads one row of `x`, and writes that row of `output`.
            return unsafe { stream.launch(&module, "peak", grid, &[x, &x.cols(), output]) };
        }
        let of_row = |row: &[f32]| {
            let mut most = vec![0f32; lanes];
            row.chunks(lanes)
                .for_each(|some| most.iter_mut().zip(some).for_each(|(most, x)| *most = most.max(x.abs())));
            most.into_iter().fold(0.0, f32::max)
        };
        stream.write(output, &stream.read(x)?.chunks(x.cols()).map(of_row).collect::<Vec<_>>())
    }
}

/// The largest magnitude in a tensor.
pub fn of(x: &Tensor, stream: &Stream) -> Result<f32> {
    let kernel = || Peak { rows: bucket(x.rows()), cols: x.cols() };
    let (lanes, output) = (stream.choose(kernel())?.unwrap_or(32), stream.alloc(x.rows(), 1, Dtype::F32)?);
    let tensors = Scratch { inputs: vec![x.clone()], output };
    kernel().run(&lanes, &tensors, stream)?;
    let peaks = stream.read(&tensors.output)?;
    stream.pace().map(|()| peaks.into_iter().fold(0.0, f32::max))
}
