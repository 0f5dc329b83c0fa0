//! Files of weights: well-formed ones that only the stand-in loads, and adapters for the real test model.

use serde_json::json;

use super::World;

const ALIGNMENT: usize = 32;
/// The hidden size of SmolLM2-135M.
const WIDTH: usize = 576;
const RANK: usize = 8;

#[derive(Default)]
pub struct Gguf {
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
    data: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Gguf {
    pub fn of(architecture: &str) -> Self {
        Self::default().text("general.architecture", architecture)
    }

    /// It has the dimensions of a model of seven billion weights, and no chat template.
    pub fn base(architecture: &str) -> Self {
        let numbers = [
            ("block_count", 32),
            ("embedding_length", 4096),
            ("attention.head_count", 32),
            ("context_length", 32_768),
        ];
        numbers
            .into_iter()
            .fold(Self::of(architecture), |file, (key, number)| {
                file.number(&format!("{architecture}.{key}"), number)
            })
    }

    pub fn chat(architecture: &str) -> Self {
        Self::base(architecture).text("tokenizer.chat_template", "{{ messages }}")
    }

    pub fn adapter(architecture: &str) -> Self {
        Self::of(architecture)
            .text("general.type", "adapter")
            .text("adapter.type", "lora")
    }

    fn key(mut self, name: &str, kind: u32, value: &[u8]) -> Self {
        self.keys
            .push([&string(name), &kind.to_le_bytes()[..], value].concat());
        self
    }

    pub fn text(self, name: &str, text: &str) -> Self {
        self.key(name, 8, &string(text))
    }

    pub fn number(self, name: &str, number: u32) -> Self {
        self.key(name, 4, &number.to_le_bytes())
    }

    /// Of 32-bit floats.
    fn tensor(mut self, name: &str, dimensions: &[usize], data: &[u8]) -> Self {
        let mut entry = string(name);
        entry.extend((dimensions.len() as u32).to_le_bytes());
        entry.extend(
            dimensions
                .iter()
                .flat_map(|length| (*length as u64).to_le_bytes()),
        );
        entry.extend(0u32.to_le_bytes());
        entry.extend((self.data.len() as u64).to_le_bytes());
        self.tensors.push(entry);
        self.data.extend(data);
        self
    }

    fn bytes(self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend((self.tensors.len() as u64).to_le_bytes());
        bytes.extend((self.keys.len() as u64).to_le_bytes());
        bytes.extend(self.keys.concat());
        bytes.extend(self.tensors.concat());
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes.extend(self.data);
        bytes
    }

    /// With one tensor that fills it.
    pub fn sized(self, size: usize) -> Vec<u8> {
        let mut bytes = self.tensor("t", &[(size - 1024) / 4], &[]).bytes();
        let pattern: Vec<u8> = (0..251).collect();
        bytes.extend(&pattern.repeat(size / 251 + 1)[..size - bytes.len()]);
        bytes
    }
}

/// A chat model of `size` bytes.
pub fn gguf(size: usize) -> Vec<u8> {
    Gguf::chat("llama").sized(size)
}

/// Either half of an adapter that is strong enough to spoil every answer.
fn noise() -> Vec<u8> {
    let value = |position: usize| (position * 7919 % 201) as f32 / 100.0 - 1.0;
    (0..WIDTH * RANK)
        .flat_map(|position| value(position).to_le_bytes())
        .collect()
}

pub fn spoiling_gguf_adapter() -> Vec<u8> {
    Gguf::adapter("llama")
        .key("adapter.lora.alpha", 6, &(RANK as f32).to_le_bytes())
        .tensor("blk.1.attn_output.weight.lora_a", &[WIDTH, RANK], &noise())
        .tensor("blk.1.attn_output.weight.lora_b", &[RANK, WIDTH], &noise())
        .bytes()
}

/// The files of a repository whose `config.json` has these fields added or replaced.
pub fn repository(
    fields: serde_json::Value,
    template: Option<&str>,
) -> Vec<(&'static str, Vec<u8>)> {
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32_768, "vocab_size": 1000,
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    vec![
        ("config.json", config.to_string().into()),
        ("model.safetensors", vec![7; 4096]),
        (
            "tokenizer.json",
            br#"{"pre_tokenizer": {"type": "ByteLevel"}}"#.into(),
        ),
        (
            "tokenizer_config.json",
            json!({ "chat_template": template }).to_string().into(),
        ),
    ]
}

impl World {
    /// Saves a model as Transformers does, in a folder of the home.
    pub fn save_model(&self, folder: &str, fields: serde_json::Value, template: Option<&str>) {
        for (name, bytes) in repository(fields, template) {
            self.write(&format!("home/{folder}/{name}"), bytes);
        }
    }

    /// A GGUF model of one small layer, which a real engine can run.
    pub fn write_random_model(&self, name: &str) {
        let write = "import pathlib, sys, random_model as m; \
            m.write_model(pathlib.Path(sys.argv[1]), m.Dimensions('m', layers=1, width=256, hidden=256, heads=8, vocabulary=1024))";
        let mut python = self.command(super::testbed("python/bin/python"));
        super::Run::ok(
            python
                .env("PYTHONPATH", super::repository("benches/gpu_check"))
                .args(["-B", "-c", write, name]),
        );
    }

    /// Saves an adapter for the real test model as PEFT does.
    pub fn save_spoiling_adapter(&self, folder: &str) {
        let half = noise();
        let entry = |shape: [usize; 2], start: usize| json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, start + half.len()] });
        let module = "base_model.model.model.layers.1.self_attn.o_proj";
        let header = json!({
            format!("{module}.lora_A.weight"): entry([RANK, WIDTH], 0),
            format!("{module}.lora_B.weight"): entry([WIDTH, RANK], half.len()),
        });
        let config = json!({ "peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"] });
        self.write(
            &format!("home/{folder}/adapter_config.json"),
            config.to_string(),
        );
        self.write(
            &format!("home/{folder}/adapter_model.safetensors"),
            [string(&header.to_string()), half.repeat(2)].concat(),
        );
    }
}
