//! A plugin's process: calls as lines of JSON, and an end that leaves nothing behind.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use dflash_engine::{Context, NodeResult};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The longest line that a plugin may answer with.
const LONGEST_FRAME: u64 = 64 << 20;
/// This many lines of standard error are kept, each cut to this many bytes.
const TAIL: (usize, u64) = (20, 2000);
const POLL: Duration = Duration::from_millis(50);
/// A plugin whose input has been closed, or which has closed its output, gets this long to exit by itself.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Child {
    process: std::process::Child,
    context: Context,
    timeout: Duration,
    calls: u64,
    /// Pipes can block, so a thread has them. Dropping this closes the plugin's input.
    requests: Option<Sender<Vec<u8>>>,
    replies: Receiver<Vec<u8>>,
    tail: Arc<Mutex<VecDeque<String>>>,
    /// Closes when standard error has been read to its end.
    logged: Receiver<()>,
    /// The process group, until it has been killed.
    group: Arc<Mutex<Option<Pid>>>,
}

fn converse(mut input: ChildStdin, output: ChildStdout, requests: &Receiver<Vec<u8>>, replies: &Sender<Vec<u8>>) {
    let mut output = BufReader::new(output);
    for request in requests {
        // A plugin that has stopped reading may still have answered.
        let _ = input.write_all(&request);
        let mut reply = Vec::new();
        let _ = output.by_ref().take(LONGEST_FRAME + 1).read_until(b'\n', &mut reply);
        let _ = replies.send(reply);
    }
    // Its output stays open until it has gone: a plugin takes a closed one to mean that the engine was killed.
    drop(input);
    let _ = std::io::copy(&mut output, &mut std::io::sink());
}

fn log(name: &str, errors: ChildStderr, tail: &Mutex<VecDeque<String>>) {
    let mut errors = BufReader::new(errors);
    let mut line = Vec::new();
    while errors.by_ref().take(TAIL.1).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        let text = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        tracing::info!("{name}: {text}");
        let mut tail = tail.lock();
        tail.push_back(text);
        if tail.len() > TAIL.0 {
            tail.pop_front();
        }
        line.clear();
    }
}

fn kill(group: &Mutex<Option<Pid>>) {
    group.lock().take().into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
}

impl Child {
    /// Starts a program, with no shell, in a process group of its own: Ctrl-C must not reach it before the run has saved.
    pub(super) fn start(command: &[String], timeout: Duration, context: &Context) -> NodeResult<Self> {
        let mut program = Command::new(&command[0]);
        program.args(&command[1..]).env("DFLASH_FLOW_PLUGIN", "1").process_group(0);
        let process = program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut process = process.map_err(|error| format!("cannot start {:?}: {error}", command[0]))?;
        let (Some(input), Some(output), Some(errors)) =
            (process.stdin.take(), process.stdout.take(), process.stderr.take())
        else {
            unreachable!("all three were piped");
        };
        let (requests, asked) = bounded(1);
        let (answered, replies) = bounded(1);
        let (logging, logged) = bounded(0);
        let tail = Arc::<Mutex<_>>::default();
        let group = Arc::new(Mutex::new(Some(Pid::from_child(&process))));
        let name = context.name.clone();
        let kept = tail.clone();
        let to_kill = group.clone();
        std::thread::spawn(move || converse(input, output, &asked, &answered));
        std::thread::spawn(move || {
            log(&name, errors, &kept);
            drop(logging);
        });
        context.on_stop(move || kill(&to_kill));
        Ok(Self {
            process,
            context: context.clone(),
            timeout,
            calls: 0,
            requests: Some(requests),
            replies,
            tail,
            logged,
            group,
        })
    }

    /// Makes the call `name` with the entries of `request`, and waits for its answer.
    pub(super) fn call<T: DeserializeOwned>(&mut self, name: &str, mut request: Value) -> NodeResult<T> {
        self.calls += 1;
        (request["call"], request["id"]) = (name.into(), self.calls.into());
        self.requests.iter().try_for_each(|requests| requests.send(format!("{request}\n").into_bytes()))?;
        let start = Instant::now();
        let mut has_exited = false;
        let line = loop {
            match self.replies.recv_timeout(POLL) {
                Ok(line) => break line,
                // Its own children may keep its output open.
                Err(RecvTimeoutError::Timeout) if !has_exited && start.elapsed() < self.timeout => {
                    has_exited = self.process.try_wait()?.is_some();
                }
                Err(RecvTimeoutError::Timeout) if !has_exited => {
                    let span = humantime::format_duration(self.timeout);
                    return Err(self.fail(&format!("did not answer {name} within {span}, its timeout")));
                }
                Err(_) => break Vec::new(),
            }
        };
        self.context.advance();
        if line.is_empty() {
            self.wait();
            return Err(self.fail(&format!("ended without answering {name}")));
        } else if line.len() as u64 > LONGEST_FRAME {
            return Err(self.fail(&format!("answered {name} with a line of over 64 MiB; put tensors in shared memory")));
        }
        let reply = serde_json::from_slice::<Value>(&line).ok().filter(|reply| reply["id"] == self.calls);
        let Some(reply) = reply else {
            let shown = String::from_utf8_lossy(line[..line.len().min(80)].trim_ascii_end());
            return Err(
                self.fail(&format!("wrote {shown:?}, which is not a line of JSON with the id of the call {name}"))
            );
        };
        if let Some(error) = reply.get("error").filter(|error| !error.is_null()) {
            self.wait();
            return Err(
                self.fail(&format!("failed in {name}: {}", error.as_str().map_or(error.to_string(), String::from)))
            );
        }
        serde_path_to_error::deserialize(reply).map_err(|error| self.fail(&format!("answered {name} wrongly: {error}")))
    }

    /// Closes the plugin's input, and gives it a moment to exit.
    fn wait(&mut self) {
        self.requests = None;
        let start = Instant::now();
        while start.elapsed() < GRACE && matches!(self.process.try_wait(), Ok(None)) {
            std::thread::sleep(POLL / 10);
        }
    }

    /// Ends a plugin that has finished. One that exits with an error even then has failed.
    pub(super) fn close(&mut self) -> NodeResult {
        self.wait();
        let failed = self.process.try_wait()?.is_some_and(|status| !status.success());
        if failed { Err(self.fail("failed as it exited")) } else { Ok(()) }
    }

    /// Ends the plugin, and says what it did, how it ended and what it wrote last.
    pub(super) fn fail(&mut self, what: &str) -> Box<dyn std::error::Error + Send + Sync> {
        kill(&self.group);
        let status = self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let _ = self.logged.recv_timeout(Duration::from_secs(1));
        let tail: String = self.tail.lock().iter().map(|line| format!("\n  | {line}")).collect();
        let tail = if tail.is_empty() {
            " It wrote nothing to standard error".into()
        } else {
            format!(" Its standard error ended with:{tail}")
        };
        format!("the plugin {what}. It ended with {status}.{tail}").into()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill(&self.group);
        let _ = self.process.wait();
    }
}
