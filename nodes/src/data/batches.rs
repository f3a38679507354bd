//! Joins the lines of a batch's input file to those of its output file, by `custom_id`.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::calls::status;

/// A row that is half of a call.
pub(super) struct Half {
    index: usize,
    id: String,
    is_input: bool,
    has_failed: bool,
    /// The numbers of its entry in `data` and of its folder.
    place: [usize; 2],
}

/// What becomes of such a row.
pub(super) enum Joined {
    /// It is an input, and the row of this index is its output.
    With(usize),
    /// It is an output that an input has taken, or a failed try before that.
    Taken,
    /// Several calls have its id.
    Ambiguous,
}

impl Half {
    pub(super) fn of(text: &[u8], index: usize, place: [usize; 2]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Line {
            custom_id: Value,
            body: Option<IgnoredAny>,
            response: Option<Response>,
            error: Option<IgnoredAny>,
        }
        #[derive(Deserialize)]
        struct Response {
            status_code: Value,
        }
        memchr::memmem::find(text, b"\"custom_id\"")?;
        let Line { custom_id, body, response, error } = serde_json::from_slice(text).ok()?;
        let is_output = response.is_some() || error.is_some();
        let has_failed =
            error.is_some() || response.is_some_and(|Response { status_code }| status(&status_code) != Some(200.0));
        (body.is_some() != is_output).then(|| Self {
            index,
            id: custom_id.to_string(),
            is_input: !is_output,
            has_failed,
            place,
        })
    }
}

/// Every batch may count its ids from 1, so halves are sought ever further apart: in one folder of one entry, in one
/// folder, and anywhere.
pub(super) fn join(halves: &[Half]) -> HashMap<usize, Joined> {
    let mut joined = HashMap::new();
    for skipped in 0..=2 {
        let mut groups = HashMap::<_, Vec<&Half>>::new();
        for half in halves.iter().filter(|half| !joined.contains_key(&half.index)) {
            groups.entry((&half.place[skipped..], &half.id)).or_default().push(half);
        }
        for group in groups.into_values() {
            let (inputs, mut outputs): (Vec<&Half>, Vec<_>) = group.iter().partition(|half| half.is_input);
            outputs.sort_by_key(|output| output.has_failed);
            match (&inputs[..], &outputs[..]) {
                ([], _) | (_, []) => {}
                ([input], [output, others @ ..]) if others.iter().all(|other| other.has_failed) => {
                    joined.extend(outputs.iter().map(|output| (output.index, Joined::Taken)));
                    joined.insert(input.index, Joined::With(output.index));
                }
                _ => joined.extend(group.iter().map(|half| (half.index, Joined::Ambiguous))),
            }
        }
    }
    joined
}
