//! Where the rows of a decoding pass stand, in its tensors and in the caches.

use crate::{Arena, Dtype, Error, Result, Stream, Tensor};

/// The next tokens of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first of them among the pass's tokens.
    pub first: usize,
    /// How many there are.
    pub count: usize,
    /// The first one's position in its row, and so how many came before it.
    pub position: usize,
    /// Where the row's position 0 lies in the KV cache.
    pub base: usize,
    /// Its place in a cache of recurrent states.
    pub slot: usize,
}

/// [`Run`]s on the device. The memory that they take depends on their number alone, so recorded work can be replayed
/// on others.
pub struct Runs {
    pub(super) table: Tensor,
    /// The most tokens in one.
    pub(super) longest: usize,
    /// The tokens that each row has with them.
    pub(super) lengths: Vec<usize>,
    /// What the tensors that they index must have at least: tokens, cached keys and slots.
    extent: [usize; 3],
}

impl Runs {
    /// Uploads them.
    pub fn new(stream: &Stream, arena: &Arena, runs: &[Run]) -> Result<Self> {
        let table = arena.take_as(runs.len(), 5, Dtype::U32)?;
        let fields = runs.iter().flat_map(|run| [run.first, run.count, run.position, run.base, run.slot]);
        stream.write(&table, &fields.map(|field| field as u32).collect::<Vec<_>>())?;
        let most = |of: fn(&Run) -> usize| runs.iter().map(of).max().unwrap_or(0);
        let extent = [
            most(|run| run.first + run.count),
            most(|run| run.base + run.position + run.count),
            most(|run| run.slot + 1),
        ];
        let lengths = runs.iter().map(|run| run.position + run.count).collect();
        Ok(Self { table, longest: most(|run| run.count), lengths, extent })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.table.rows()
    }

    /// The most tokens in one.
    pub fn longest(&self) -> usize {
        self.longest
    }

    pub(super) fn read(&self, index: usize) -> Run {
        let [first, count, position, base, slot] = std::array::from_fn(|i| self.table.row::<u32>(index)[i] as usize);
        Run { first, count, position, base, slot }
    }

    /// Refuses runs that pass these numbers of tokens, cached keys and slots.
    pub(super) fn expect_within(&self, limits: [usize; 3]) -> Result<()> {
        if self.extent.iter().zip(limits).all(|(&extent, limit)| extent <= limit) {
            return Ok(());
        }
        Err(Error::Shape {
            name: "a decoding pass",
            expected: format!("within {limits:?}"),
            found: format!("{:?}", self.extent),
        })
    }
}
