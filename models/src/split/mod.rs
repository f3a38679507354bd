//! A target on one device, or as consecutive ranges of layers on several.
//!
//! A split target has a thread for each of its devices. Each takes its own micro-batches through all the ranges, and the
//! threads take turns on every device, so all devices are busy at once. Only the residual stream and the taps cross.

mod balance;
mod layout;
mod placed;

pub(crate) use layout::Cut;
pub use layout::Layout;
pub use placed::PlacedTarget;
pub(crate) use placed::Tokens;

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use dflash_kernels::{DeviceId, DeviceOptions, Devices};

    use super::*;
    use crate::Precision;
    use crate::spec::Tapped;
    use crate::testing::Fixture;

    #[test]
    fn any_split_gives_the_features_of_the_whole() {
        let fixture = Fixture::new("qwen3_5_text");
        let work = fixture.work();
        let tapped = Tapped { taps: vec![1, 3], final_state: true };
        let ids: Vec<u32> = (0..20).map(|i| i * i % 13).collect();
        let rows = [&ids[..7], &ids[7..]];
        let whole = fixture.features(&tapped, &rows);
        let all = Devices::with_options(DeviceOptions::default());
        let fit = |count| {
            let devices: Vec<_> = (0..count).map(|number| all.open(DeviceId::Cpu(number)).unwrap()).collect();
            Layout::for_features(fixture.model.clone(), &tapped, Precision::Native, None, 20, &devices).map(Arc::new)
        };
        for count in 1..=5 {
            let layout = fit(count).unwrap();
            layout.dry_run(20, &layout.devices().next().unwrap().costing().unwrap()).unwrap();
            let features = work.take_like(&whole).unwrap();
            PlacedTarget::load(&layout, work.stream)
                .unwrap()
                .forward(&rows, &features, work.stream, work.arena)
                .unwrap();
            assert_eq!(work.stream.read(&features).unwrap(), work.stream.read(&whole).unwrap(), "{count} devices");
        }
        assert!(fit(6).err().unwrap().to_string().contains("5 layers"));
    }
}
