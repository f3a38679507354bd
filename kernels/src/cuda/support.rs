//! Which GPUs, drivers and libraries can do what.

use super::libraries::Version;

/// Refuses a GPU of this compute capability, or its driver.
pub(super) fn check_gpu(capability: usize, driver: Version) -> Result<(), String> {
    if capability >= 80 && driver >= Version(12, 8, 0) {
        return Ok(());
    }
    Err(format!(
        "is sm_{capability} with a driver for CUDA {driver}; it takes sm_80 or later and a driver for CUDA 12.8 or later \
         (570 or later). Use the device cpu to run without it"
    ))
}

/// Refuses FP8 on such a GPU, in a process that has opened so many.
pub(super) fn check_fp8(capability: usize, gpus: usize, cublas: Version) -> Result<(), String> {
    match capability {
        ..89 => Err(format!("is sm_{capability}, and fp8 takes sm_89 or later; set precision to auto")),
        // NVIDIA's CUB-9487.
        120 | 121 if gpus > 1 && cublas < Version(13, 2, 0) => Err(format!(
            "is sm_{capability}, where cuBLAS {cublas} can fail to launch FP8 products on all but the first GPU of a \
             process. Install 13.2 or later with `pip install -U 'nvidia-cublas==13.*'`, start one process per GPU, or \
             set precision to auto"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_on_several_sm_120_gpus_takes_a_new_cublas() {
        let old = Version(13, 1, 1);
        assert!(check_fp8(120, 4, old).unwrap_err().contains("cuBLAS 13.1.1"));
        assert!(check_fp8(120, 1, old).and(check_fp8(90, 4, old)).and(check_fp8(120, 4, Version(13, 2, 0))).is_ok());
    }

    #[test]
    fn the_oldest_driver_is_for_cuda_12_8() {
        assert!(check_gpu(80, Version(12, 8, 0)).and(check_gpu(120, Version(13, 0, 0))).is_ok());
        assert!(check_gpu(90, Version(12, 6, 0)).unwrap_err().contains("CUDA 12.6;"));
    }
}
