//! What `llama-server` prints: where the model landed, and which lines belong in the job's log.

use std::collections::BTreeSet;

use crate::engine::DevicePlacement;

/// Warnings and errors with these words go on to quote a request or an answer. The client gets the same words.
const QUOTING: [&str; 10] = [
    "unable to match sampler",
    "got exception",
    "got another exception",
    "send_error",
    "parsing grammar",
    "JSON schema conversion",
    "common_chat",
    "peg_parse",
    "Wrong type supplied",
    "handle_media",
];

/// Words in a line, and the stage of loading that begins with it.
const STAGES: [(&str, &str); 3] = [
    ("loading model tensors", "reading the weights"),
    ("constructing llama_context", "setting aside the cache"),
    ("warming up the model", "warming up"),
];

pub(super) fn stage(line: &str) -> Option<&'static str> {
    STAGES
        .into_iter()
        .find_map(|(words, stage)| line.contains(words).then_some(stage))
}

/// What the log of the present run has shown.
#[derive(Default)]
pub(super) struct LoadLog {
    /// Layers offloaded, and in all.
    layers: Option<(u32, u32)>,
    /// The devices that hold some of the weights, such as `CUDA0`.
    devices: BTreeSet<String>,
    pub is_loaded: bool,
    /// A quotation may have many lines, and only the first has a time and a level.
    is_in_quotation: bool,
}

impl LoadLog {
    /// Returns whether the line is to be kept. Once loaded, it prints twenty for each request.
    pub fn note(&mut self, line: &str) -> bool {
        if !self.is_loaded {
            self.note_placement(line);
            return true;
        }
        let mut words = line.split(' ');
        let has_time = words
            .next()
            .is_some_and(|time| time.split('.').flat_map(str::parse::<u32>).count() == 4);
        let level = words
            .next()
            .filter(|level| has_time && ["D", "I", "W", "E"].contains(level));
        if QUOTING.iter().any(|words| line.contains(words)) {
            self.is_in_quotation = true;
        } else if level.is_some() {
            self.is_in_quotation = false;
        }
        let is_routine = matches!(level, Some("D" | "I"))
            || !line.contains(' ')
            || line.starts_with('\t')
            || line.contains(" time = ");
        !self.is_in_quotation && !is_routine
    }

    fn note_placement(&mut self, line: &str) {
        let offloaded = || {
            let (done, all) = line
                .split_once("offloaded ")?
                .1
                .strip_suffix(" layers to GPU")?
                .split_once('/')?;
            Some((done.parse().ok()?, all.parse().ok()?))
        };
        self.layers = offloaded().or(self.layers);
        if let Some(buffer) = line
            .split_once(" model buffer size")
            .and_then(|(start, _)| start.rsplit(' ').next())
            && !buffer.starts_with("CPU")
            && !buffer.ends_with("_Host")
            && !["BLAS", "AMX"].contains(&buffer)
        {
            self.devices.insert(buffer.into());
        }
    }

    /// A GPU build counts layers as offloaded even when it has found no device, so a GPU's buffer must show too.
    pub fn placement(&self, gpus: usize) -> DevicePlacement {
        // A build for Vulkan alone ignores the variables that hide a GPU.
        let on_vulkan = self
            .devices
            .iter()
            .filter(|device| device.starts_with("Vulkan"))
            .count();
        if on_vulkan > gpus {
            return DevicePlacement::Trespassing(format!(
                "llama.cpp uses {on_vulkan} GPUs through Vulkan, and was given {gpus}"
            ));
        }
        match self.layers.filter(|_| !self.devices.is_empty()) {
            Some((done, all)) if done == all => DevicePlacement::Gpu,
            Some((done, all)) => {
                DevicePlacement::Cpu(format!("llama.cpp put {done} of {all} layers on the GPU"))
            }
            None => DevicePlacement::Cpu("llama.cpp found no GPU that it can use".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placement(lines: &[&str]) -> DevicePlacement {
        let mut log = LoadLog::default();
        for line in lines.iter() {
            log.note(&format!("0.00.726.935 I load_tensors: {line}"));
        }
        log.placement(1)
    }

    #[test]
    fn only_every_layer_in_a_gpus_buffer_counts_as_on_the_gpu() {
        let cpu = "  CPU_Mapped model buffer size =   281.81 MiB";
        let gpu = "       CUDA0 model buffer size =  4403.49 MiB";
        assert_eq!(
            placement(&["offloaded 33/33 layers to GPU", cpu, gpu]),
            DevicePlacement::Gpu
        );
        let partly = DevicePlacement::Cpu("llama.cpp put 20 of 33 layers on the GPU".into());
        assert_eq!(
            placement(&["offloaded 20/33 layers to GPU", cpu, gpu]),
            partly
        );
        let none = DevicePlacement::Cpu("llama.cpp found no GPU that it can use".into());
        assert_eq!(
            placement(&[
                "offloaded 33/33 layers to GPU",
                cpu,
                "CUDA_Host model buffer size = 1 MiB",
                "AMX model buffer size = 1 MiB"
            ]),
            none
        );
        assert_eq!(placement(&[cpu]), none);
    }

    #[test]
    fn a_model_that_spreads_onto_hidden_gpus_is_found_out() {
        let on = |device| format!("     Vulkan{device} model buffer size =  4403.49 MiB");
        let all = "offloaded 33/33 layers to GPU";
        assert_eq!(placement(&[all, &on(0)]), DevicePlacement::Gpu);
        assert!(matches!(
            placement(&[all, &on(0), &on(1)]),
            DevicePlacement::Trespassing(_)
        ));
    }

    #[test]
    fn a_warning_that_quotes_a_request_is_dropped_with_all_of_its_lines() {
        let mut log = LoadLog {
            is_loaded: true,
            ..LoadLog::default()
        };
        let lines = [
            "0.01.000.000 W srv operator(): got exception: Missing 'role' in message: {",
            "  \"content\": \"a secret\" }",
            "0.02.000.000 E CUDA error: out of memory",
        ];
        assert_eq!(lines.map(|line| log.note(line)), [false, false, true]);
    }
}
