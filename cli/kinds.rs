//! The text of `nodes`.

use dflash_engine::{Declaration, Kind, Parameter, Placement, Port};

pub(crate) fn describe(kind: &Kind) -> String {
    let Declaration { kind: name, about, inputs, outputs, placement } = &kind.declaration;
    let ports = |ports: &[Port]| match ports {
        [] => "none".to_owned(),
        _ => ports.iter().map(|port| format!("{} ({})", port.name, port.item)).collect::<Vec<_>>().join(", "),
    };
    let devices = match placement {
        Placement::OneCpu => "one replica, on the CPU",
        Placement::Replicas => "a replica on each one listed",
    };
    let parameters: String = kind.parameters.iter().map(parameter).collect();
    format!(
        "{name}: {about}\n  inputs: {}\n  outputs: {}\n  devices: {devices}\n  params:{parameters}",
        ports(inputs),
        ports(outputs)
    )
}

fn parameter(parameter: &Parameter) -> String {
    let takes = if parameter.choices.is_empty() { &parameter.types } else { &parameter.choices }.join(" | ");
    let default = match &parameter.default {
        _ if parameter.required => ", required".into(),
        Some(value) => format!(", default {}", value.to_string().trim_matches('"')),
        None => String::new(),
    };
    format!("\n    {} ({takes}{default})\n        {}", parameter.name, parameter.about)
}
