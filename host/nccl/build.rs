//! Gives the library NCCL's name, and keeps it loaded, because it starts threads.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2,-z,nodelete");
}
