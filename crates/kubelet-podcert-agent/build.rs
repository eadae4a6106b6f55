//! Generates the gRPC servers. protox reads the protos, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let protos = protox::compile(["csi.proto", "registration.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().build_client(false).btree_map(".").compile_fds(protos)?)
}
