//! Cuts layers into a range for each device.

use std::ops::Range;

/// The cut whose largest cost is least, where `cost` is that of a range on the device of that number.
fn min_max(layers: usize, devices: usize, cost: impl Fn(usize, Range<usize>) -> f64) -> (f64, Vec<Range<usize>>) {
    // For each number of layers, the best cut of them over the devices so far.
    let mut best = vec![Some((f64::NEG_INFINITY, Vec::new()))];
    for device in 0..devices {
        let ending = |end: usize| {
            let starts = best.iter().take(end).enumerate().filter_map(|(start, cut)| Some((start, cut.as_ref()?)));
            let costs = starts.map(|(start, (before, cut))| (cost(device, start..end).max(*before), start, cut));
            let (worst, start, cut) = costs.min_by(|a, b| a.0.total_cmp(&b.0))?;
            Some((worst, cut.iter().cloned().chain(std::iter::once(start..end)).collect()))
        };
        best = (0..=layers).map(ending).collect();
    }
    best.pop().flatten().expect("there are no more devices than layers")
}

/// The ranges that take the most even time among those that fit, or if none does among those that lack least. Returns
/// the bytes that the tightest device lacks too.
pub(super) fn balance(seconds: &[f64], bytes: &[usize], room: &[i64]) -> (f64, Vec<Range<usize>>) {
    let lack =
        |device: usize, range: Range<usize>| (bytes[range].iter().sum::<usize>() as f64 - room[device] as f64).max(0.0);
    let (least, _) = min_max(seconds.len(), room.len(), lack);
    let time = |device, range: Range<usize>| {
        if lack(device, range.clone()) > least { f64::INFINITY } else { seconds[range].iter().sum() }
    };
    (least, min_max(seconds.len(), room.len(), time).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_even_as_far_as_memory_allows() {
        let seconds = [3.0, 1.0, 1.0, 1.0, 1.0, 1.0];
        assert_eq!(balance(&seconds, &[10; 6], &[99, 99]), (0.0, vec![0..2, 2..6]));
        assert_eq!(balance(&seconds, &[10; 6], &[99, 25]), (0.0, vec![0..4, 4..6]));
        assert_eq!(balance(&seconds, &[10; 6], &[25, 25]), (5.0, vec![0..3, 3..6]));
        assert_eq!(balance(&seconds[..3], &[10; 3], &[0, 99, 99]), (10.0, vec![0..1, 1..2, 2..3]));
    }
}
