//! Deflates the committed PTX, which would otherwise add over 5 MB to every program, and lists its
//! modules for `backend/ptx.rs`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=ptx");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let mut modules = Vec::new();
    for target in ["sm_80", "sm_90"] {
        fs::create_dir_all(out.join(target))?;
        for module in fs::read_dir(Path::new("ptx").join(target))? {
            let module = module?;
            let deflated = miniz_oxide::deflate::compress_to_vec(&fs::read(module.path())?, 3);
            fs::write(out.join(target).join(module.file_name()), deflated)?;
            modules.extend(module.path().file_stem().map(|name| format!("{name:?}")));
        }
    }
    modules.sort();
    modules.dedup();
    fs::write(out.join("modules.rs"), format!("embedded!({});", modules.join(", ")))
}
