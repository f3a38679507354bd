//! The text of `nodes`.

use dflash_engine::{Declaration, Kind, Parameter, Placement, Port};

/// The inputs, the outputs and the devices.
fn facts(Kind { declaration: Declaration { inputs, outputs, placement, .. }, splits, .. }: &Kind) -> [String; 3] {
    let ports = |ports: &[Port]| match ports {
        [] if inputs.is_empty() && outputs.is_empty() => "as its parameters say".to_owned(),
        [] => "none".to_owned(),
        _ => ports.iter().map(|port| format!("{} ({})", port.name, port.item)).collect::<Vec<_>>().join(", "),
    };
    let devices = match placement {
        Placement::OneCpu => "one replica, on the CPU",
        _ if *splits => "a replica on each one listed, or with its layers split over an inner list",
        Placement::Replicas | Placement::DataParallel => "a replica on each one listed",
    };
    [ports(inputs), ports(outputs), devices.into()]
}

fn takes(parameter: &Parameter) -> String {
    let words = if parameter.choices.is_empty() { &parameter.types } else { &parameter.choices }.join(" | ");
    match &parameter.default {
        _ if parameter.required => format!("{words}, required"),
        Some(value) => format!("{words}, default {}", value.to_string().trim_matches('"')),
        None => words,
    }
}

/// A parameter's help, with the artifacts that it may name.
fn help(parameter: &Parameter, kind: &Kind) -> String {
    let content = kind.reads.iter().find(|(key, _)| *key == parameter.name).map(|(_, content)| content);
    let reference = content.map(|content| format!(" `{{from: NODE}}` takes {content} from an earlier stage."));
    parameter.about.clone() + &reference.unwrap_or_default()
}

/// What it leaves for later stages, between `before` and `after`, if anything.
fn artifacts(kind: &Kind, [before, after]: [&str; 2]) -> String {
    let each: Vec<_> = kind.writes.iter().map(|written| format!("{} ({})", written.name, written.content)).collect();
    if each.is_empty() { String::new() } else { format!("{before}{}{after}", each.join(", ")) }
}

pub(crate) fn describe(of @ Kind { declaration, parameters, .. }: &Kind) -> String {
    let [inputs, outputs, devices] = facts(of);
    let Declaration { kind, about, .. } = declaration;
    let parameters: String =
        parameters.iter().map(|p| format!("\n    {} ({})\n        {}", p.name, takes(p), help(p, of))).collect();
    let parameters = if parameters.is_empty() { " none" } else { &parameters };
    let writes = artifacts(of, ["\n  artifacts: ", ""]);
    format!(
        "{kind}: {about}\n  inputs: {inputs}\n  outputs: {outputs}{writes}\n  devices: {devices}\n  params:{parameters}"
    )
}

pub(crate) fn markdown(of @ Kind { declaration, parameters, .. }: &Kind) -> String {
    let [inputs, outputs, devices] = facts(of);
    let Declaration { kind, about, .. } = declaration;
    let row = |p: &Parameter| {
        format!("\n| `{}` | {} | {} |", p.name, takes(p).replace(" |", ","), help(p, of).replace('|', "\\|"))
    };
    let rows: String = parameters.iter().map(row).collect();
    let head = if rows.is_empty() { "" } else { "\n\n| Parameter | Takes | Meaning |\n|---|---|---|" };
    let writes = artifacts(of, [" Artifacts: ", "."]);
    format!("## {kind}\n\n{about}\n\nInputs: {inputs}. Outputs: {outputs}.{writes} Devices: {devices}.{head}{rows}")
}
