//! A picture as SVG. Each stage is a band, in which a node stands one column after the last of its producers.

use std::fmt::Write;

use console::measure_text_width;
use html_escape::encode_text;

use super::{Arrow, BOTTLENECK, Shape};

/// A monospaced font, so that a text's width is known without rendering it.
const CHARACTER: f64 = 7.3;
const LINE: f64 = 16.0;
const PADDING: f64 = 12.0;
/// The room for an arrow to bend in, on each side of its label.
const BEND: f64 = 34.0;
const INK: &str = "#374151";

fn size(lines: &[String]) -> (f64, f64) {
    (lines.iter().map(|line| measure_text_width(line)).max().unwrap_or(0) as f64 * CHARACTER, lines.len() as f64 * LINE)
}

/// A place in a column: for a shape, for an arrow's label, or for an arrow that only passes through.
#[derive(Clone, Copy, Default)]
struct Cell {
    left: f64,
    right: f64,
    middle: f64,
}

/// One stage. Shapes stand in the even columns, and labels in the odd ones.
struct Band {
    shapes: Vec<(usize, Cell)>,
    /// For each arrow, the cells from its label on.
    routes: Vec<(usize, Vec<Cell>)>,
    width: f64,
    height: f64,
}

#[derive(Clone, Copy)]
enum Occupant {
    Shape(usize),
    Arrow(usize),
}

fn lay_out(stage: usize, shapes: &[Shape], arrows: &[Arrow], top: f64) -> Band {
    let within =
        || arrows.iter().enumerate().filter(|(_, arrow)| !arrow.is_wait && shapes[arrow.ends[0]].stage == stage);
    let mut column = vec![0; shapes.len()];
    let mut columns = Vec::<Vec<Occupant>>::new();
    for shape in (0..shapes.len()).filter(|&shape| shapes[shape].stage == stage) {
        let feeding = || within().filter(|(_, arrow)| arrow.ends[1] == shape);
        column[shape] = feeding().map(|(_, arrow)| column[arrow.ends[0]] + 2).max().unwrap_or(0);
        columns.resize(columns.len().max(column[shape] + 1), Vec::new());
        columns[column[shape]].push(Occupant::Shape(shape));
        for (number, arrow) in feeding() {
            (column[arrow.ends[0]] + 1..column[shape]).for_each(|passed| columns[passed].push(Occupant::Arrow(number)));
        }
    }
    let extent = |index: usize, occupant: Occupant| match occupant {
        Occupant::Shape(shape) => {
            (size(&shapes[shape].lines).0 + 2.0 * PADDING, size(&shapes[shape].lines).1 + 3.0 * PADDING)
        }
        // A label stands above its arrow, with as much room below so that the arrow is in the middle.
        Occupant::Arrow(arrow) if index == column[arrows[arrow].ends[0]] + 1 => {
            (size(&arrows[arrow].lines).0, 2.0 * size(&arrows[arrow].lines).1 + PADDING)
        }
        Occupant::Arrow(_) => (0.0, 2.0 * PADDING),
    };
    let tall = |(index, occupants): (usize, &Vec<Occupant>)| occupants.iter().map(|&o| extent(index, o).1).sum::<f64>();
    let height = columns.iter().enumerate().map(tall).fold(0.0, f64::max);
    let mut band = Band {
        shapes: Vec::new(),
        routes: within().map(|(number, _)| (number, Vec::new())).collect(),
        width: 0.0,
        height,
    };
    let mut left = 2.0 * PADDING;
    for (index, mut occupants) in columns.into_iter().enumerate() {
        // Each stands as high as what leads to it, so that few arrows cross.
        let last = |arrow: usize| {
            let passed = band.routes.iter().find(|(number, _)| *number == arrow).and_then(|(_, cells)| cells.last());
            passed
                .or(band.shapes.iter().find(|(shape, _)| *shape == arrows[arrow].ends[0]).map(|(_, cell)| cell))
                .map_or(0.0, |cell| cell.middle)
        };
        let pull = |occupant: &Occupant| match *occupant {
            Occupant::Arrow(arrow) => last(arrow),
            Occupant::Shape(shape) => {
                within().find(|(_, arrow)| arrow.ends[1] == shape).map_or(0.0, |(arrow, _)| last(arrow))
            }
        } as i64;
        occupants.sort_by_cached_key(pull);
        let width = occupants.iter().map(|&occupant| extent(index, occupant).0).fold(0.0, f64::max);
        let spare = (height - tall((index, &occupants))) / occupants.len().max(1) as f64;
        let mut above = top;
        for occupant in occupants {
            let own = extent(index, occupant).1 + spare;
            let cell = Cell { left, right: left + width, middle: above + own / 2.0 };
            above += own;
            match occupant {
                Occupant::Shape(shape) => band.shapes.push((shape, cell)),
                Occupant::Arrow(arrow) => band
                    .routes
                    .iter_mut()
                    .filter(|(number, _)| *number == arrow)
                    .for_each(|(_, cells)| cells.push(cell)),
            }
        }
        band.width = left + width + 2.0 * PADDING;
        left += width + BEND;
    }
    band
}

/// Centred lines, of which the first starts at `top`.
fn text(svg: &mut String, lines: &[String], x: f64, top: f64, first_is_bold: bool) {
    for (number, line) in lines.iter().enumerate() {
        let y = top + LINE * (number as f64 + 0.75);
        let bold = if first_is_bold && number == 0 { " font-weight='bold'" } else { "" };
        let _ = writeln!(svg, "<text x='{x:.0}' y='{y:.0}' text-anchor='middle'{bold}>{}</text>", encode_text(line));
    }
}

pub(super) fn draw(shapes: &[Shape], arrows: &[Arrow]) -> String {
    let mut svg = String::new();
    let mut top = PADDING;
    let mut width = 0.0f64;
    let stages: Vec<_> = shapes.chunk_by(|a, b| a.stage == b.stage).map(|stage| stage[0].stage).collect();
    for &stage in &stages {
        if stages.len() > 1 {
            let waits = arrows.iter().filter(|arrow| arrow.is_wait && shapes[arrow.ends[1]].stage == stage);
            let after: String = waits.map(|arrow| format!(", after {}", shapes[arrow.ends[0]].lines[0])).collect();
            let title = format!("stage {}{after}", stage + 1);
            let _ = writeln!(
                svg,
                "<text x='{PADDING}' y='{:.0}' font-style='italic'>{}</text>",
                top + LINE,
                encode_text(&title)
            );
            (top, width) = (top + LINE + PADDING / 2.0, width.max(size(&[title]).0 + 2.0 * PADDING));
        }
        let band = lay_out(stage, shapes, arrows, top);
        let cell_of =
            |wanted| band.shapes.iter().find(|(shape, _)| *shape == wanted).map(|(_, cell)| *cell).unwrap_or_default();
        for (number, cells) in &band.routes {
            let (Arrow { ends, lines, .. }, Some(label)) = (&arrows[*number], cells.first()) else { continue };
            let [mut at, end] = ends.map(cell_of);
            let mut path = String::new();
            let start = format!("M{:.0} {:.0}", at.right, at.middle);
            for cell in cells.iter().chain([&Cell { right: end.left, ..end }]) {
                let bend = (at.right + cell.left) / 2.0;
                let _ = write!(
                    path,
                    " C{bend:.0} {:.0} {bend:.0} {1:.0} {2:.0} {1:.0} H{3:.0}",
                    at.middle,
                    cell.middle,
                    cell.left - 8.0,
                    cell.right
                );
                at = *cell;
            }
            let _ = writeln!(svg, "<path d='{start}{path}' fill='none' stroke='{INK}' marker-end='url(#head)'/>");
            text(&mut svg, lines, (label.left + label.right) / 2.0, label.middle - size(lines).1 - 3.0, false);
        }
        for &(shape, Cell { left, right, middle }) in &band.shapes {
            let Shape { lines, fill, is_bottleneck, .. } = &shapes[shape];
            let (stroke, thickness) = if *is_bottleneck { (BOTTLENECK, 3) } else { (INK, 1) };
            let height = size(lines).1 + 2.0 * PADDING;
            let _ = writeln!(
                svg,
                "<rect x='{left:.0}' y='{:.0}' width='{:.0}' height='{height:.0}' rx='8' fill='{fill}' stroke='{stroke}' stroke-width='{thickness}'/>",
                middle - height / 2.0,
                right - left
            );
            text(&mut svg, lines, (left + right) / 2.0, middle - size(lines).1 / 2.0, true);
        }
        (top, width) = (top + band.height + PADDING, width.max(band.width));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{top:.0}' viewBox='0 0 {width:.0} {top:.0}' \
         font-family='monospace' font-size='12' fill='#111827' role='img' aria-label='The pipeline'>\n<marker id='head' \
         viewBox='0 0 10 10' refX='10' refY='5' markerWidth='9' markerHeight='9' orient='auto'><path d='M0 0L10 5L0 10z' \
         fill='{INK}'/></marker>\n<rect width='100%' height='100%' fill='white'/>\n{svg}</svg>"
    )
}
