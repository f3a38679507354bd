//! Ending a run early, making it shorter, and changing its later stages.

mod support;

use support::runs::*;
use support::*;

fn whole(project: &Project, settings: &[&str], flags: &[&str]) -> Ran {
    let usual = ["max_new_tokens=12", "eval_tokens=12", "steps=4"];
    Ran::of(project.pipeline("dflash.yaml", "out", &[&usual, settings].concat()).args(flags))
}

/// Leaves a finished run as if it had been killed after this step's checkpoint.
fn rewind(project: &Project, step: u64) {
    let later = entries(&project.path("out/checkpoints"))
        .into_iter()
        .filter(|name| name.strip_prefix("step-").is_some_and(|own| own.parse::<u64>().unwrap() > step));
    later.for_each(|name| std::fs::remove_dir_all(project.path(&format!("out/checkpoints/{name}"))).unwrap());
    let mut summary = project.json("out/summary.json");
    summary["status"] = "running".into();
    for stage in summary["stages"].as_array_mut().unwrap().iter_mut().filter(|stage| stage["name"] != "prompts") {
        stage["finished"] = false.into();
    }
    project.write("out/summary.json", summary.to_string());
}

#[test]
fn patience_ends_training_at_the_same_step_on_any_layout_and_the_later_stages_run() {
    let project = Project::new(40);
    let settings = ["steps=400", "patience=2", "loader.eval_every=3", "checkpoint.keep=99"];
    let ran = whole(&project, &settings, &[]).succeeded();
    let scores: Vec<_> =
        project.metric("out", "eval_acceptance").into_iter().filter(|score| score.is_finite()).collect();
    let stale =
        |count: usize| scores[..count - 2].iter().any(|&best| best >= scores[count - 2] && best >= scores[count - 1]);
    assert_eq!((3..=scores.len()).find(|&count| stale(count)), Some(scores.len()), "{scores:?}");
    let last = 3 * scores.len();
    assert!(last < 400 && ran.out.contains(&format!("ended at step {last},")), "{}", ran.out);
    assert!(
        project.path(&format!("out/checkpoints/step-{last}")).is_dir()
            && project.path("out/evaluate/eval.json").is_file()
    );
    assert!(whole(&project, &settings, &[]).succeeded().out.contains("already finished"));
    rewind(&project, last as u64);
    whole(&project, &settings, &[]).succeeded();
    assert_eq!(steps_logged(&project, "out"), last);

    let usual = ["max_new_tokens=12", "eval_tokens=12", "edges.2.capacity=64"];
    Project::as_ranks(2, || project.pipeline("dflash.yaml", "ranks", &[&usual[..], &settings].concat())).succeeded();
    assert_eq!(steps_logged(&project, "ranks"), last);
    project.run("none", &["drafter.patience=1"]).failed(1, &["patience needs held-out rows"]);
}

#[test]
fn a_shortened_run_decays_its_rate_from_where_it_is() {
    let project = Project::new(24);
    let run = |steps| whole(&project, &[steps, "checkpoint.every=5", "checkpoint.keep=99"], &[]);
    run("steps=50").succeeded();
    let planned = project.metric("out", "lr");
    run("steps=30").failed(1, &["has done 50 steps", "--redo loader"]);
    rewind(&project, 10);
    run("steps=9").failed(1, &["has done 10 steps"]);
    run("steps=20").succeeded();
    let rates = project.metric("out", "lr");
    let decay = (0..10).map(|done| planned[10] * (1.0 - f64::from(done) / 10.0));
    assert_eq!(rates, planned[..10].iter().copied().chain(decay).collect::<Vec<_>>());
    assert!(project.path("out/evaluate/eval.json").is_file());
    rewind(&project, 15);
    run("steps=20").succeeded();
    assert_eq!(project.metric("out", "lr"), rates);
}

#[test]
fn a_later_stage_starts_over_with_new_settings_and_the_earlier_ones_stay() {
    let project = Project::new(24);
    let written = |name: &str| project.path(name).metadata().unwrap().modified().unwrap();
    whole(&project, &[], &[]).succeeded();
    let [answers, export] = ["out/regenerate/answers.jsonl", "out/drafter/model.safetensors"];
    let first = [answers, export].map(written);
    whole(&project, &["eval_tokens=6"], &[]).succeeded();
    assert_eq!([answers, export].map(written), first);
    let tokens = |name| project.json(name)["prompts"][0]["output_ids"].as_array().unwrap().len();
    assert_eq!(["out/evaluate/eval.json", "out/previous.1/evaluate/eval.json"].map(tokens), [6, 12]);

    let old = project.weights("out");
    let changed = ["lr=0.01", "checkpoint.every=2"];
    whole(&project, &changed, &[]).succeeded();
    Ran::of(&mut project.pipeline("dflash.yaml", "direct", &["max_new_tokens=12", "steps=4", "lr=0.01"])).succeeded();
    assert_same_run(&project, "out", "direct");
    assert!(written(answers) == first[0] && project.weights("out/previous.2") == old);

    rewind(&project, 2);
    whole(&project, &[], &[]).failed(1, &["drafter's lr was 0.01", "--redo loader"]);
    whole(&project, &[], &["--redo", "drafter"]).succeeded();
    assert!(written(answers) == first[0] && project.weights("out") == old);
    whole(&project, &["max_new_tokens=5"], &[]).failed(1, &["regenerate's max_new_tokens"]);
    whole(&project, &[], &["--redo", "draftr"]).failed(2, &["did you mean \"drafter\""]);
}

#[test]
fn a_drafter_is_fine_tuned_and_measured_at_another_block_size() {
    let project = Project::new(10);
    project.run("first", &[]).succeeded();
    project.run("out", &["drafter.init=first/drafter", "pack.block_size=4"]).succeeded();
    assert_eq!(project.json("out/drafter/config.json")["block_size"], 4);
    let arguments = [
        "eval",
        "--model",
        "model",
        "--drafter",
        "first/drafter",
        "--data",
        "rows.jsonl",
        "--json",
        "--block-size",
        "3",
        "--max-new-tokens",
        "9",
    ];
    let measured: serde_json::Value = Ran::of(&mut project.program(&arguments)).succeeded().out.parse().unwrap();
    assert_eq!(measured["slots"].as_array().unwrap().len(), 2);
}

#[test]
fn the_plain_cross_entropy_is_the_same_under_every_weighting_and_runs_are_compared() {
    let project = Project::new(10);
    let recipes = [
        ("flat", "drafter.gamma=1e9"),
        ("dpace", "drafter.weighting=dpace"),
        ("two", "drafter.devices=[cpu:0, cpu:1]"),
    ];
    let entropies = recipes.map(|(output, setting)| {
        project.run(output, &[setting]).succeeded();
        project.metric(output, "cross_entropy")[0]
    });
    // Where every slot weighs the same, it is the loss.
    let flat = project.metric("flat", "loss")[0];
    assert!(entropies.iter().all(|entropy| (entropy / flat - 1.0).abs() < 1e-5), "{entropies:?} {flat}");
    Ran::of(&mut project.program(&["report", "flat", "dpace", "-o", "both.html"])).succeeded();
    let page = String::from_utf8(project.read("both.html")).unwrap();
    assert!(
        ["<td>flat/drafter</td>", "<td>dpace/drafter</td>", "weighting: dpace", "Cross-entropy"]
            .iter()
            .all(|part| page.contains(part))
    );
}
