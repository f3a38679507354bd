//! DSpark and LiLiCorr, together with checkpoints, replicas, stored features, `check` and `eval`.

use serde_json::Value;

use super::assert_close;
use super::support::*;

const HEADS: [&str; 2] = ["drafter.architecture=dspark", "drafter.architecture=lilicorr"];

#[test]
fn a_resumed_run_equals_an_unbroken_one_and_keeps_its_loss() {
    for head in HEADS {
        let project = Project::new(10);
        let steady = [head, "drafter.optimizer=muon", "drafter.schedule=constant", "drafter.warmup=0"];
        let run = |output, more: &[&str]| project.run(output, &[&steady, more].concat());
        run("unbroken", &["steps=5"]).succeeded();
        run("out", &["steps=2"]).succeeded();
        run("out", &["steps=5", "drafter.loss=lk"]).failed(1, &["loss"]);
        run("out", &["steps=5"]).failed(0, &["continuing from out/checkpoints/step-2"]);
        assert!(project.weights("out") == project.weights("unbroken"), "{head}");
    }
}

#[test]
fn replicas_follow_one_and_so_do_dsparks_passes() {
    for head in HEADS {
        let project = Project::new(9);
        let usual =
            [head, "drafter.weighting=dpace", "drafter.optimizer=muon", "loader.micro_batch_tokens=30", "steps=4"];
        let run = |output, more: &[&str]| project.run(output, &[&usual, more].concat()).succeeded();
        run("one", &[]);
        run("three", &["drafter.devices=[cpu:0, cpu:1, cpu:2]"]);
        assert_close(&project, ["three", "one"], 1e-3);
        if head == HEADS[0] {
            run("passes", &["pack.pass_slots=32"]);
            assert_close(&project, ["passes", "one"], 1e-3);
        }
    }
}

#[test]
fn exports_decode_to_the_targets_own_replies_at_any_block_size() {
    for (head, command, drafted) in
        [(HEADS[0], "--speculative-algorithm DSPARK", 4), (HEADS[1], "llama.cpp does not", 3)]
    {
        let project = Project::new(20);
        let ran = project.run("out", &[head, "pack.block_size=4", "steps=3"]).succeeded();
        assert!(
            ran.out.contains(command) && ran.out.contains(&format!("\"num_speculative_tokens\":{drafted}")),
            "{}",
            ran.out
        );
        let eval = ["eval", "--model", "model", "--drafter", "out/drafter", "--data", "rows.jsonl", "--json"];
        for more in [&[][..], &["--temperature", "0.8"], &["--block-size", "2"], &["--rows", "7"]] {
            let ran = Ran::of(project.program(&eval).args(["--max-new-tokens", "11"]).args(more)).succeeded();
            let trials: Value = serde_json::from_str(&ran.out).unwrap();
            assert!(trials["prompts"].as_array().unwrap().iter().all(|trial| trial["identical"] == true), "{more:?}");
        }
    }
}

#[test]
fn check_names_what_is_wrong_with_a_head() {
    let faults = [
        [
            ("/sample_from_anchor", Value::Null, "at the top level"),
            ("/markov_rank", 8.into(), "some readers take"),
            ("/markov_head_type", "rnn".into(), "not supported"),
        ],
        [
            ("/dflash_config/lilicorr_logit_scale", Value::Null, "lilicorr_logit_scale is missing"),
            ("/dflash_config/conv_group_size", Value::Null, "or neither"),
            ("/dflash_config/lilicorr_num_heads", 5.into(), "must divide"),
        ],
    ];
    for (head, faults) in HEADS.into_iter().zip(faults) {
        let project = Project::new(4);
        project.run("out", &[head, "steps=1"]).succeeded();
        let check = || Ran::of(&mut project.program(&["check", "out/drafter", "--model", "model"]));
        check().succeeded();
        let config = project.json("out/drafter/config.json");
        for (path, value, part) in faults {
            let mut broken = config.clone();
            *broken.pointer_mut(path).unwrap() = value;
            project.write("out/drafter/config.json", broken.to_string());
            let ran = check();
            assert!(ran.status == 1 && ran.out.contains(part), "{part}: {}{}", ran.out, ran.err);
        }
    }
}

#[test]
fn what_a_head_cannot_take_is_refused() {
    let project = Project::new(4);
    project.run("long", &[HEADS[0], "pack.block_size=32"]).failed(1, &["DSpark", "under 32"]);
    project.run("out", &[HEADS[1], "pack.block_size=4", "steps=1"]).succeeded();
    project
        .run("short", &["drafter.init=out/drafter", "pack.block_size=3"])
        .failed(1, &["blocks of 4", "block_size of 3"]);
    let eval = ["eval", "--model", "model", "--drafter", "out/drafter", "--data", "rows.jsonl", "--block-size", "5"];
    Ran::of(&mut project.program(&eval)).failed(1, &["trained for blocks of 4"]);
    Ran::of(&mut project.pipeline("offline.yaml", "stored", &["epochs=1", HEADS[1]]))
        .failed(1, &["lilicorr", "final_state"]);
}
