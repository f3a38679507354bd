//! What a lock per kernel buys: two threads tune different kernels on different devices, with the registry as it is
//! and with one global lock put around it.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use dflash_kernels::tuner::{Scratch, Tunable};
use dflash_kernels::{Device, DeviceId, DeviceOptions, Devices, Dtype, Result, Stream};

/// A kernel whose candidates keep one core busy for a while.
struct Busy<const ID: usize>;

impl<const ID: usize> Tunable for Busy<ID> {
    const KERNEL: &'static str = ["first", "second"][ID];
    const SOURCE: &'static str = "";
    type Candidate = u64;

    fn key(&self) -> String {
        String::new()
    }

    fn candidates(&self, _: &Device) -> Result<Vec<u64>> {
        Ok(vec![50_000_000, 40_000_000])
    }

    fn scratch(&self, stream: &Stream) -> Result<Scratch> {
        Ok(Scratch { inputs: vec![], output: stream.alloc(1, 1, Dtype::F32)? })
    }

    fn run(&self, rounds: &u64, _: &Scratch, stream: &Stream) -> Result<()> {
        stream.threads(|| _ = black_box((0..*rounds).fold(1u64, |sum, i| black_box(sum.wrapping_mul(31) ^ i))))
    }
}

fn median_time(threads: usize, global: Option<&Mutex<()>>) -> Duration {
    let once = |_| {
        let mut options = DeviceOptions::default();
        options.threads = 1;
        let devices = &Devices::with_options(options);
        let start = Instant::now();
        std::thread::scope(|scope| {
            for number in 0..threads {
                scope.spawn(move || {
                    let stream = devices.open(DeviceId::Cpu(number)).unwrap().stream().unwrap();
                    let _turn = global.map(Mutex::lock);
                    if number == 0 { stream.choose(Busy::<0>) } else { stream.choose(Busy::<1>) }.unwrap();
                });
            }
        });
        start.elapsed()
    };
    let mut times: Vec<_> = (0..5).map(once).collect();
    times.sort();
    times[2]
}

fn main() {
    println!("one tuning:                  {:.0?}", median_time(1, None));
    println!("two, with a lock per kernel: {:.0?}", median_time(2, None));
    println!("two, with a global lock:     {:.0?}", median_time(2, Some(&Mutex::new(()))));
}
