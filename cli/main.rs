//! The `dflash-flow` program.

fn main() -> std::process::ExitCode {
    dflash_flow::main(&dflash_flow::nodes::registry())
}
