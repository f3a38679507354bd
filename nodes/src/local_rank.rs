//! Gives each process of a machine its own GPUs.

use dflash_engine::Context;

/// A process's number on its machine and how many are there, as torchrun, Open MPI, MPICH and srun say.
const LAUNCHERS: [[&str; 2]; 4] = [
    ["LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
];

/// Slurm writes counts as in `4(x2),3`, the greatest first.
fn leading_number(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The first GPU of process `index` of `count`, where each needs `named` of the `visible` ones.
fn first_of([index, count]: [usize; 2], named: usize, visible: usize, is_bound: bool) -> Result<usize, String> {
    if count.saturating_mul(named) <= visible {
        return Ok(index * named);
    }
    // The launcher may have shown each process its own GPUs alone.
    if is_bound || visible <= 1 || count <= 1 {
        return Ok(0);
    }
    Err(format!(
        "{count} processes run on this machine, and each takes the {named} GPU(s) that the pipeline names, but there are \
         {visible}. Start fewer processes, or name only one process's GPUs, from cuda:0"
    ))
}

/// The GPU that `cuda:0` means in this process.
pub(crate) fn first_gpu(context: &Context) -> Result<usize, String> {
    let place = LAUNCHERS.into_iter().find_map(|[index, count]| Some([leading_number(index)?, leading_number(count)?]));
    let Some(place) = place.filter(|_| context.rank.count > 1) else { return Ok(0) };
    let visible = dflash_kernels::cuda::gpu_count().unwrap_or(0);
    first_of(place, context.gpus_named(), visible, std::env::var_os("CUDA_VISIBLE_DEVICES").is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_take_consecutive_gpus_unless_each_sees_only_its_own() {
        assert_eq!(first_of([3, 4], 1, 4, false), Ok(3));
        assert_eq!(first_of([1, 2], 4, 8, true), Ok(4));
        assert_eq!(first_of([1, 2], 2, 2, true), Ok(0));
        assert_eq!(first_of([1, 2], 1, 1, false), Ok(0));
        assert!(first_of([0, 4], 4, 4, false).unwrap_err().contains("4 processes"));
    }
}
