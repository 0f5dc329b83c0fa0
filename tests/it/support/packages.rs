//! Engines as conda-forge and their makers publish them, with the stand-in as the program.

use std::fs;
use std::process::Command;

use super::hub::{Hub, sha256};
use super::{Run, Value, example, json};

const IS_ARM: bool = cfg!(target_arch = "aarch64");

/// The one that the tests have built, under an engine's name.
pub fn stand_in_as(program: &str) -> (String, Vec<u8>) {
    (program.into(), fs::read(example("stand-in")).unwrap())
}

fn archive(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        builder.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    std::io::Write::write_all(&mut encoder, bytes).unwrap();
    encoder.finish().unwrap()
}

fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a"), bytes).unwrap();
    Command::new("bzip2").arg(folder.path().join("a")).ok();
    fs::read(folder.path().join("a.bz2")).unwrap()
}

/// A package of conda's, which holds one shell script.
pub struct Package<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub build: &'a str,
    pub depends: &'a [&'a str],
    pub program: &'a str,
    pub script: String,
}

impl Hub {
    pub fn conda_channel(&self, packages: &[Package]) {
        let subdir = if IS_ARM { "linux-aarch64" } else { "linux-64" };
        let mut records = serde_json::Map::new();
        for Package {
            name,
            version,
            build,
            depends,
            program,
            script,
        } in packages
        {
            let mut record = json!({ "name": name, "version": version, "build": build, "build_number": 0, "depends": depends, "subdir": subdir });
            let bytes = bzip2(&archive(&[
                ("info/index.json".into(), record.to_string().into()),
                ("info/files".into(), format!("bin/{program}\n").into()),
                (
                    format!("bin/{program}"),
                    format!("#!/bin/sh\n{script}\n").into(),
                ),
            ]));
            record["sha256"] = sha256(&bytes).into();
            record["size"] = bytes.len().into();
            let file = format!("{name}-{version}-{build}.tar.bz2");
            self.put(&format!("/conda-forge/{subdir}/{file}"), bytes);
            records.insert(file, record);
        }
        let index = |subdir: &str, records: Value| {
            let index = json!({ "info": { "subdir": subdir }, "packages": records });
            self.put(
                &format!("/conda-forge/{subdir}/repodata.json"),
                index.to_string(),
            );
        };
        index(subdir, records.into());
        index("noarch", json!({}));
    }

    /// `flavour` is as in the archive's name, such as `-cuda-12.8`.
    pub fn llamacpp_release(&self, flavour: &str, (program, bytes): (String, Vec<u8>)) {
        let base = "/ggml-org/llama.cpp/releases/download/b12651";
        let name = format!(
            "llama-b12651-bin-ubuntu{flavour}-{}.tar.gz",
            if IS_ARM { "arm64" } else { "x64" }
        );
        let mut assets = Vec::new();
        for (name, file) in [
            (
                format!("cudart-{name}"),
                ("cudart/libcudart.so.12".into(), vec![0]),
            ),
            (name, (format!("llama-b12651/{program}"), bytes)),
        ] {
            let bytes = gzip(&archive(&[file]));
            assets.push(json!({ "name": name, "digest": format!("sha256:{}", sha256(&bytes)) }));
            self.put(&format!("{base}/{name}"), bytes);
        }
        self.put(
            "/api/v3/repos/ggml-org/llama.cpp/releases/tags/b12651",
            json!({ "assets": assets }).to_string(),
        );
    }

    pub fn ollama_release(&self) {
        let base = "/ollama/ollama/releases/download/v0.32.15";
        let stem = format!("ollama-linux-{}", if IS_ARM { "arm64" } else { "amd64" });
        let mut sums = String::new();
        for (name, file) in [
            (format!("{stem}.tar.zst"), stand_in_as("bin/ollama")),
            (
                format!("{stem}-rocm.tar.zst"),
                ("lib/ollama/rocm/libggml-hip.so".into(), vec![0]),
            ),
        ] {
            let bytes = zstd::encode_all(&archive(&[file])[..], 1).unwrap();
            sums += &format!("{}  ./{name}\n", sha256(&bytes));
            self.put(&format!("{base}/{name}"), bytes);
        }
        self.put(&format!("{base}/sha256sum.txt"), sums);
    }
}

/// Upstream's build for NVIDIA GPUs.
pub const CUDA_FLAVOUR: &str = if IS_ARM { "-cuda-13.5" } else { "-cuda-12.8" };
