//! Earlier names and shapes of public items, as aliases and thin wrappers. Nothing else in the crate uses them.
#![allow(deprecated, missing_docs)]

use std::path::PathBuf;

use crate::{Device, DeviceCopier, DeviceOptions, Devices, GpuModel, Member, Result, Stream, Tensor, Transfer};

#[deprecated(note = "use `GpuModel`")]
pub type CardModel = GpuModel;
#[deprecated(note = "use `DeviceCopier`")]
pub type Courier = DeviceCopier;
#[deprecated(note = "use `Transfer`")]
pub type Parcel = Transfer;

#[deprecated(note = "use `gpu_count`")]
pub fn card_count() -> Result<usize, String> {
    crate::cuda::gpu_count()
}

#[deprecated(note = "use `DeviceOptions`")]
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub cache: Option<PathBuf>,
    pub portable: bool,
    pub threads: usize,
    pub profile: bool,
    pub imagined: Option<(usize, GpuModel)>,
}

impl Options {
    pub fn from_env() -> Self {
        let DeviceOptions { cache, portable, threads, profile, simulated, .. } = DeviceOptions::from_env();
        Self { cache, portable, threads, profile, imagined: simulated }
    }
}

impl From<Options> for DeviceOptions {
    fn from(Options { cache, portable, threads, profile, imagined }: Options) -> Self {
        Self { cache, portable, threads, profile, simulated: imagined, ..Self::default() }
    }
}

impl Devices {
    #[deprecated(note = "use `Devices::with_options`")]
    pub fn new(options: Options) -> Self {
        Self::with_options(options.into())
    }
}

impl Device {
    #[deprecated(note = "use `Device::dry_run`")]
    pub fn rehearsal(&self, purpose: &str) -> Result<Stream> {
        self.dry_run(purpose)
    }

    #[deprecated(note = "use `Device::is_simulated`")]
    pub fn is_imagined(&self) -> bool {
        self.is_simulated()
    }
}

impl Stream {
    #[deprecated(note = "use `Stream::is_dry_run`")]
    pub fn is_rehearsal(&self) -> bool {
        self.is_dry_run()
    }
}

impl Member {
    #[deprecated(note = "use `Member::all_reduce`")]
    pub fn sum(&mut self, stream: &Stream, values: &Tensor) -> Result<()> {
        self.all_reduce(stream, values)
    }

    #[deprecated(note = "use `Member::dry_run`")]
    pub fn rehearse(stream: &Stream) -> Result<()> {
        Self::dry_run(stream)
    }
}

impl DeviceCopier {
    #[deprecated(note = "use `DeviceCopier::copy`")]
    pub fn bring(&mut self, parcel: &Transfer) -> Result<Transfer> {
        self.copy(parcel)
    }

    #[deprecated(note = "use `DeviceCopier::copy_to_host`")]
    pub fn fetch(&mut self, parcel: &Transfer) -> Result<Tensor> {
        self.copy_to_host(parcel)
    }

    #[deprecated(note = "use `DeviceCopier::receive`")]
    pub fn deliver(&mut self, parcel: &Transfer, stream: &Stream) -> Result<Tensor> {
        self.receive(parcel, stream)
    }
}

pub(crate) mod ops {
    use crate::ops::{
        DecodeAttention, DpaceWeights, FlashAttention, FlashAttentionBackward, Quantise, QuantiseBounded, Quantised,
        RmsNorm, Runs, ScoredSlots, SwiGlu, TallyMetrics, TeacherLogits, Visibility,
    };
    use crate::{Dtype, Op, OpCost, Operands, Result, Stream, Tensor};

    /// Implements `Op` by way of the operation that `with` hands to a closure.
    macro_rules! forward_op {
        ($($name:ident),*) => {$(
            impl Op for $name<'_> {
                fn validate(&self, dtype: Dtype) -> Result<()> {
                    self.with(|op| op.validate(dtype))
                }

                fn operands(&self) -> Operands<'_> {
                    self.with(|op| op.operands().detached())
                }

                fn cost(&self) -> OpCost {
                    self.with(|op| op.cost())
                }

                fn cpu(&self, stream: &Stream) -> Result<()> {
                    self.with(|op| op.cpu(stream))
                }

                fn cuda(&self, stream: &Stream) -> Result<()> {
                    self.with(|op| op.cuda(stream))
                }
            }
        )*};
    }

    forward_op!(Attention, AttentionBackward, CachedAttention, Dpace, Maker, Tally);

    #[deprecated(note = "use `TeacherLogits`")]
    pub type Teach<'a> = TeacherLogits<'a>;

    #[deprecated(note = "use `FlashAttention`")]
    #[derive(Clone, Copy)]
    pub struct Attention<'a> {
        pub q: &'a Tensor,
        pub k: &'a Tensor,
        pub v: &'a Tensor,
        pub head_dim: usize,
        pub visibility: &'a Visibility,
        pub gate: Option<&'a Tensor>,
        pub out: &'a Tensor,
        pub log_sums: Option<&'a Tensor>,
    }

    impl<'a> Attention<'a> {
        fn current(&self) -> FlashAttention<'a> {
            let Self { q, k, v, head_dim, visibility, gate, out, log_sums } = *self;
            FlashAttention { gate, logsumexps: log_sums, ..FlashAttention::new([q, k, v], head_dim, visibility, out) }
        }

        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            call(&self.current())
        }
    }

    #[deprecated(note = "use `FlashAttentionBackward`")]
    #[derive(Clone, Copy)]
    pub struct AttentionBackward<'a> {
        pub forward: Attention<'a>,
        pub d_out: &'a Tensor,
        pub offsets: &'a Tensor,
        pub d_q: &'a Tensor,
        pub d_k: &'a Tensor,
        pub d_v: &'a Tensor,
    }

    impl AttentionBackward<'_> {
        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            let Self { forward, d_out, offsets, d_q, d_k, d_v } = *self;
            call(&FlashAttentionBackward::new(forward.current(), d_out, offsets, [d_q, d_k, d_v]))
        }
    }

    #[deprecated(note = "use `DecodeAttention`")]
    #[derive(Clone, Copy)]
    pub struct CachedAttention<'a> {
        pub q: &'a Tensor,
        pub k: &'a Tensor,
        pub v: &'a Tensor,
        pub head_dim: usize,
        pub runs: &'a Runs,
        pub window: Option<usize>,
        pub causal: bool,
        pub gate: Option<&'a Tensor>,
        pub partials: &'a Tensor,
        pub out: &'a Tensor,
    }

    impl CachedAttention<'_> {
        pub fn working_width(runs: &Runs, heads: usize, kv_heads: usize, head_dim: usize) -> usize {
            DecodeAttention::working_width(runs, heads, kv_heads, head_dim)
        }

        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            let Self { q, k, v, head_dim, runs, window, causal, gate, partials, out } = *self;
            call(&DecodeAttention::new([q, k, v], head_dim, runs, partials, out).masked(window, causal).gated(gate))
        }
    }

    #[deprecated(note = "use `DpaceWeights`")]
    #[derive(Clone, Copy)]
    pub struct Dpace<'a> {
        pub outcomes: &'a Tensor,
        pub ranks: &'a Tensor,
        pub block_size: usize,
        pub weights: &'a Tensor,
        pub gradient: Option<&'a Tensor>,
    }

    impl Dpace<'_> {
        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            let Self { outcomes, ranks, block_size, weights, gradient } = *self;
            call(&DpaceWeights::new(ScoredSlots::new(outcomes, weights, ranks, block_size), gradient))
        }
    }

    #[deprecated(note = "use `TallyMetrics`")]
    #[derive(Clone, Copy)]
    pub struct Tally<'a> {
        pub outcomes: &'a Tensor,
        pub weights: &'a Tensor,
        pub ranks: &'a Tensor,
        pub block_size: usize,
        pub rows: usize,
        pub tokens: usize,
        pub per_row: bool,
        pub totals: &'a Tensor,
    }

    impl Tally<'_> {
        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            let Self { outcomes, weights, ranks, block_size, rows, tokens, per_row, totals } = *self;
            let slots = ScoredSlots::new(outcomes, weights, ranks, block_size);
            call(&TallyMetrics::new(slots, (rows, tokens), per_row, totals))
        }
    }

    #[deprecated(note = "use `RmsNorm` or `SwiGlu`")]
    #[derive(Clone, Copy)]
    pub enum Maker<'a> {
        Norm(RmsNorm<'a>),
        SwiGlu(SwiGlu<'a>),
    }

    impl<'a> Maker<'a> {
        pub fn out(&self) -> &'a Tensor {
            match self {
                Self::Norm(RmsNorm { out, .. }) | Self::SwiGlu(SwiGlu { out, .. }) => out,
            }
        }

        fn with<T>(&self, call: impl FnOnce(&dyn Op) -> T) -> T {
            match self {
                Self::Norm(op) => call(op),
                Self::SwiGlu(op) => call(op),
            }
        }
    }

    #[deprecated(note = "use `RmsNormQuantise` or `SwiGluQuantise`")]
    #[derive(Clone, Copy)]
    pub struct QuantiseMade<'a> {
        pub maker: Maker<'a>,
        pub keeps: bool,
        pub out: &'a Quantised,
    }

    /// In two passes, since the fused operations bound their rows and it fills the format's range.
    impl Op for QuantiseMade<'_> {
        fn validate(&self, dtype: Dtype) -> Result<()> {
            self.maker.validate(dtype)?;
            QuantiseBounded::new(self.quantise().x, self.out).validate(dtype)
        }

        fn operands(&self) -> Operands<'_> {
            self.maker.operands().write("values", &self.out.values).write("scales", &self.out.scales)
        }

        fn cpu(&self, stream: &Stream) -> Result<()> {
            self.maker.cpu(stream)?;
            self.quantise().cpu(stream)
        }

        fn cuda(&self, stream: &Stream) -> Result<()> {
            self.maker.cuda(stream)?;
            self.quantise().cuda(stream)
        }
    }

    impl QuantiseMade<'_> {
        fn quantise(&self) -> Quantise<'_> {
            let (Maker::Norm(RmsNorm { out: x, .. }) | Maker::SwiGlu(SwiGlu { out: x, .. })) = self.maker;
            Quantise { x, transpose: false, out: self.out }
        }
    }
}
