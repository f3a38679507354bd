//! A picture for Graphviz and for Mermaid. Shapes go by number, so that names are only ever labels.

use super::{Arrow, BOTTLENECK, Shape};

/// The shapes' lines, within `open(stage)` and `close` if there are several stages.
fn by_stage(
    shapes: &[Shape],
    open: fn(usize) -> String,
    close: &str,
    line: impl Fn(usize, &Shape) -> String,
) -> Vec<String> {
    let (numbered, mut lines): (Vec<_>, _) = (shapes.iter().enumerate().collect(), Vec::new());
    for stage in numbered.chunk_by(|a, b| a.1.stage == b.1.stage) {
        let is_alone = stage.len() == shapes.len();
        lines.extend((!is_alone).then(|| open(stage[0].1.stage + 1)));
        lines.extend(stage.iter().map(|&(number, shape)| line(number, shape)));
        lines.extend((!is_alone).then(|| close.into()));
    }
    lines
}

pub(super) fn dot(shapes: &[Shape], arrows: &[Arrow]) -> String {
    // Graphviz reads entities in a label too.
    let escape = |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    let label = |lines: &[String]| lines.iter().map(escape).collect::<Vec<_>>().join("\\n");
    let open = |stage| format!("subgraph cluster_{stage} {{ label=\"stage {stage}\";");
    let mut lines = by_stage(shapes, open, "}", |number, Shape { lines, fill, is_bottleneck, .. }| {
        let marked = if *is_bottleneck { format!(", color=\"{BOTTLENECK}\", penwidth=3") } else { String::new() };
        format!("n{number} [label=\"{}\", fillcolor=\"{fill}\"{marked}];", label(lines))
    });
    lines.extend(arrows.iter().map(|Arrow { ends: [from, to], lines, is_wait }| {
        format!("n{from} -> n{to} [label=\"{}\"{}];", label(lines), if *is_wait { ", style=dashed" } else { "" })
    }));
    format!(
        "digraph pipeline {{\n  rankdir=LR;\n  node [shape=box, style=\"rounded,filled\", fontname=Helvetica];\n  \
         edge [fontname=Helvetica, fontsize=11];\n  {}\n}}",
        lines.join("\n  ")
    )
}

pub(super) fn mermaid(shapes: &[Shape], arrows: &[Arrow]) -> String {
    // Mermaid reads Markdown, HTML, icons, formulas and its own directives in a label, and none in a number's entity.
    let escape =
        |c: char| if c.is_alphanumeric() || " ,.-".contains(c) { c.to_string() } else { format!("#{};", u32::from(c)) };
    let label = |lines: &[String]| {
        lines.iter().map(|line| line.chars().map(escape).collect()).collect::<Vec<String>>().join("<br>")
    };
    let open = |stage| format!("subgraph stage{stage} [\"stage {stage}\"]");
    let mut lines = by_stage(shapes, open, "end", |number, shape| format!("n{number}[\"{}\"]", label(&shape.lines)));
    lines.extend(arrows.iter().map(|Arrow { ends: [from, to], lines, is_wait }| {
        format!("n{from} {}|\"{}\"| n{to}", if *is_wait { "-.->" } else { "-->" }, label(lines))
    }));
    lines.extend(shapes.iter().enumerate().map(|(number, Shape { fill, is_bottleneck, .. })| {
        let marked = if *is_bottleneck { format!(",stroke:{BOTTLENECK},stroke-width:3px") } else { String::new() };
        format!("style n{number} fill:{fill},color:#111827{marked}")
    }));
    format!("flowchart LR\n  {}", lines.join("\n  "))
}
