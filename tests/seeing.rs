//! Pictures of a pipeline, what limits it, its trace and its report.

mod support;

use std::time::Duration;

use dflash_flow::engine::*;
use dflash_flow::nodes::{DrafterStep, Loader, Pack, TargetForward, registry};
use serde_json::{Value, json};
use support::*;

/// A built-in node that takes 30 ms longer over everything.
struct Slow<N>(N);

impl<N: Node> Node for Slow<N> {
    type Params = N::Params;

    const ADVICE: &'static str = N::ADVICE;

    fn declare() -> Declaration {
        N::declare()
    }

    fn new(params: N::Params, context: Context) -> NodeResult<Self> {
        N::new(params, context).map(Self)
    }

    fn needs(&mut self, needs: &mut Needs) -> NodeResult {
        self.0.needs(needs)
    }

    fn describe(&mut self, inputs: &[Description]) -> NodeResult<Description> {
        self.0.describe(inputs)
    }

    fn params(&self) -> &N::Params {
        self.0.params()
    }

    fn plan(&mut self) -> NodeResult {
        self.0.plan()
    }

    fn worker(&self, replica: usize) -> NodeResult<Box<dyn Worker + '_>> {
        Ok(Box::new(Slow(self.0.worker(replica)?)))
    }
}

impl Worker for Slow<Box<dyn Worker + '_>> {
    fn next_step(&mut self) -> NodeResult<Option<Step>> {
        std::thread::sleep(Duration::from_millis(30));
        self.0.next_step()
    }

    fn process(&mut self, work: &Work) -> NodeResult<Outputs> {
        std::thread::sleep(Duration::from_millis(30));
        self.0.process(work)
    }

    fn mark(&mut self, mark: &mut Mark) -> NodeResult {
        self.0.mark(mark)
    }
}

fn graph(project: &Project, arguments: &[&str]) -> String {
    Ran::of(project.program(&["graph", shipped("train.yaml").to_str().unwrap()]).args(arguments)).succeeded().out
}

#[test]
fn the_node_that_is_slowed_is_named_as_the_bottleneck() {
    let project = Project::new(20);
    for (name, registry) in [
        ("loader", registry().with::<Slow<Loader>>()),
        ("target", registry().with::<Slow<TargetForward>>()),
        ("pack", registry().with::<Slow<Pack>>()),
        ("drafter", registry().with::<Slow<DrafterStep>>()),
    ] {
        let paths = [("model", "model"), ("data", "rows.jsonl"), ("output", name)];
        let mut settings = paths.map(|(key, file)| format!("{key}={}", project.path(file).display())).to_vec();
        settings.extend(["device=cpu", "steps=40"].map(String::from));
        Pipeline::load(&shipped("train.yaml"), &settings, &registry).unwrap().run(RunOptions::default()).unwrap();
        let drawn: Value = serde_json::from_str(&graph(&project, &["--format", "json", "--run", name])).unwrap();
        let marked: Vec<_> =
            drawn["nodes"].as_array().unwrap().iter().filter(|node| node["bottleneck"] == true).collect();
        assert!(marked.len() == 1 && marked[0]["name"] == name, "{drawn:#}");
        Ran::of(&mut project.program(&["report", name])).succeeded();
        assert!(
            String::from_utf8(project.read(&format!("{name}/report.html")))
                .unwrap()
                .contains(&format!("The limiting stage is {name},"))
        );
    }
}

#[test]
fn a_graph_shows_kinds_replicas_devices_items_and_bounds() {
    let project = Project::new(0);
    let settings = ["--set", "nodes.target.devices=[cuda:0, cuda:7]", "--set", "edges.2.bytes=16GiB"];
    for format in ["dot", "mermaid", "svg"] {
        let drawn = graph(&project, &[&settings[..], &["--format", format]].concat()).replace("#58;", ":");
        for part in ["target-forward, 2 replicas", "cuda:0 cuda:7", "features", "up to 2, 16.0 GiB"] {
            assert!(drawn.contains(part), "{part} in {drawn}");
        }
    }
    assert_eq!(graph(&project, &["-o", "picture.svg"]), "");
    assert!(project.read("picture.svg").starts_with(b"<svg"));
    Ran::of(&mut project.program(&["report", "model"])).failed(1, &["model/summary.json", "output folder of a run"]);
}

#[test]
fn a_trace_has_work_waits_and_checkpoints_and_a_report_keeps_data_as_text() {
    let project = Project::new(0);
    let hostile = json!({"messages": [{"role": "</td><script>alert(1)</script>\u{1b}[2J", "content": "w1"}]});
    project.write("<b>&.jsonl", (0..8).map(chat).chain([hostile]).map(|row| format!("{row}\n")).collect::<String>());
    let ran = Ran::of(project.command("out", &["data='<b>&.jsonl'"]).args(["--trace", "out/trace.json"])).succeeded();
    assert!(ran.err.contains("The limiting stage is") && !ran.err.contains('\u{1b}'), "{}", ran.err);
    let trace = project.json("out/trace.json");
    let count = |name: &str, phase: &str| {
        trace.as_array().unwrap().iter().filter(|e| e["name"] == name && e["ph"] == phase).count()
    };
    assert_eq!((count("mark", "B"), count("mark", "E")), (24, 24));
    for name in ["work", "starved", "blocked", "copy", "tuning lock", "writing state", "loading"] {
        assert!(count(name, "B") > 0, "{name}");
    }
    Ran::of(&mut project.program(&["report", "out"])).succeeded();
    let page = String::from_utf8(project.read("out/report.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;")
            && page.contains("&lt;b&gt;&amp;.jsonl")
            && !page.contains("<script")
            && !page.contains("<b>")
    );
    assert_eq!(page.matches("<polyline").count(), 6);
}

#[test]
fn the_reference_of_nodes_equals_their_declarations() {
    let printed = Ran::of(&mut Project::new(0).program(&["nodes", "--markdown"])).succeeded().out;
    let page = include_str!("../docs/nodes.md");
    assert!(
        page[page.find("## ").unwrap()..] == printed,
        "put the output of `dflash-flow nodes --markdown` in docs/nodes.md"
    );
}
