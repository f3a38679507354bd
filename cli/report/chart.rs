//! Line charts as inline SVG.

use std::fmt::Write;

use html_escape::encode_text;

const COLOURS: [&str; 8] = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#db2777", "#854d0e", "#4b5563"];
/// Longer series are shown as the means of this many stretches.
const MOST_POINTS: usize = 400;
/// The plot's edges within a picture of 520 by 260.
const AREA: [f64; 4] = [62.0, 505.0, 12.0, 218.0];

pub(super) struct Series {
    pub(super) name: String,
    /// Series of one node share a colour.
    pub(super) colour: usize,
    pub(super) is_dashed: bool,
    pub(super) points: Vec<(f64, f64)>,
}

/// Round numbers that span the values, at least `finest` apart.
fn ticks(values: impl Iterator<Item = f64> + Clone, finest: f64) -> Vec<f64> {
    let low = values.clone().fold(f64::MAX, f64::min);
    let high = values.fold(f64::MIN, f64::max);
    let least = ((high - low).max(high.abs() * 0.02) / 6.0).max(finest);
    let power = 10f64.powf(least.log10().floor());
    let step =
        [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power).find(|&step| step >= least).unwrap_or(10.0 * power);
    let first = (low / step).floor();
    (0..=((high / step).ceil() - first).clamp(1.0, 12.0) as usize).map(|i| (first + i as f64) * step).collect()
}

fn short(value: f64) -> String {
    let digits = |value: f64| format!("{value:.6}").trim_end_matches('0').trim_end_matches('.').to_owned();
    match value.abs() {
        1e9.. => format!("{value:.1e}"),
        1e4.. => digits(value / 1e3) + "k",
        _ => digits(value),
    }
}

fn thinned(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mean = |some: &[(f64, f64)]| {
        let count = some.len() as f64;
        some.iter().fold((0.0, 0.0), |(x, y), point| (x + point.0 / count, y + point.1 / count))
    };
    points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect()
}

/// The values that the scale spans. Those of a run's first twentieth are left off if they would flatten the rest.
fn in_view(all: &[Series]) -> Vec<f64> {
    let values = |skips_start: bool| -> Vec<f64> {
        let start = |series: &Series| {
            if skips_start && series.points.len() >= 10 { series.points.len().div_ceil(20) } else { 0 }
        };
        all.iter().flat_map(|series| &series.points[start(series)..]).map(|point| point.1).collect()
    };
    let span = |values: &[f64]| {
        values.iter().copied().fold(f64::MIN, f64::max) - values.iter().copied().fold(f64::MAX, f64::min)
    };
    let later = values(true);
    let whole = values(false);
    if span(&whole) > 1.5 * span(&later) && span(&later) > 0.0 { later } else { whole }
}

/// A figure with its legend; nothing if no series has a point.
pub(super) fn figure(title: &str, across: &str, mut all: Vec<Series>) -> String {
    all.retain(|series| !series.points.is_empty());
    all.iter_mut().for_each(|series| series.points = thinned(&series.points));
    if all.is_empty() {
        return String::new();
    }
    let points = all.iter().flat_map(|series| &series.points);
    let xs = ticks(points.clone().map(|point| point.0), 1.0);
    let ys = ticks(in_view(&all).into_iter(), 1e-6);
    let [left, right, top, bottom] = AREA;
    let share = |value: f64, ticks: &[f64]| (value - ticks[0]) / (ticks[ticks.len() - 1] - ticks[0]);
    let x = |value| left + (right - left) * share(value, &xs);
    let y = |value| bottom - (bottom - top) * share(value, &ys).clamp(-0.03, 1.05);
    let mut svg = String::new();
    let mut legend = String::new();
    for &tick in &ys {
        let y = y(tick);
        let label = short(tick);
        let _ = write!(
            svg,
            "<path d='M{left} {y:.1}H{right}' stroke='#e5e7eb'/><text x='54' y='{:.1}' text-anchor='end'>{label}</text>",
            y + 4.0
        );
    }
    for &tick in &xs {
        let _ = write!(svg, "<text x='{:.1}' y='236' text-anchor='middle'>{}</text>", x(tick), short(tick));
    }
    for Series { name, colour, is_dashed, points } in &all {
        let colour = COLOURS[colour % COLOURS.len()];
        let style = if *is_dashed { "dashed" } else { "solid" };
        let path: String = points.iter().map(|point| format!("{:.1},{:.1} ", x(point.0), y(point.1))).collect();
        let dashes = if *is_dashed { " stroke-dasharray='6 4'" } else { "" };
        let _ = write!(svg, "<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='1.6'{dashes}/>");
        for &(across, up) in points.iter().filter(|_| points.len() <= 32) {
            let tip = format!("{}: {up:.4}", short(across));
            let _ = write!(
                svg,
                "<circle cx='{:.1}' cy='{:.1}' r='2.6' fill='{colour}'><title>{tip}</title></circle>",
                x(across),
                y(up)
            );
        }
        let _ = write!(legend, "<span><i style='border-top:2px {style} {colour}'></i>{}</span>", encode_text(name));
    }
    format!(
        "<figure><figcaption>{title}</figcaption><svg viewBox='0 0 520 260' role='img' aria-label='{title}'>{svg}\
         <text x='283' y='256' text-anchor='middle'>{across}</text></svg><p class='legend'>{legend}</p></figure>\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_step_that_is_far_off_is_left_out_of_the_scale() {
        let highest = |first: f64| {
            let points =
                (1..=20).map(|step| (f64::from(step), if step == 1 { first } else { 5.0 - f64::from(step) / 10.0 }));
            let series = Series { name: String::new(), colour: 0, is_dashed: false, points: points.collect() };
            in_view(&[series]).into_iter().fold(0.0, f64::max)
        };
        assert_eq!([highest(60.0), highest(5.1)], [4.8, 5.1]);
    }
}
