//! HTTPS on the endpoint's port.

use crate::support::*;

const ASK: &str =
    r#"curl -sS "$OPENAI_BASE_URL/models" -H "Authorization: Bearer $OPENAI_API_KEY""#;

fn with_env(world: &World, line: &str) -> std::process::Command {
    let mut command = world.command("sh");
    command.args(["-c", &format!("eval \"$({LLMJOB} env)\" && {line}")]);
    command
}

/// Writes NAME.pem and NAME.key.
fn make_certificate(world: &World, name: &str, hosts: &str) {
    let line = format!(
        "req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem -subj /CN=lab -addext subjectAltName={hosts}"
    );
    world.command("openssl").args(line.split(' ')).ok();
}

#[test]
fn python_and_curl_trust_the_certificate_that_is_made_beside_the_systems_roots() {
    let world = World::local();
    let url = world.serve("--tls");
    assert!(url.starts_with("https://127.0.0.1:"), "{url}");
    assert_has(&with_env(&world, ASK).ok(), &["\"id\":\"m\""]);
    let script = "import openai, os, ssl, urllib.request
print(openai.OpenAI().chat.completions.create(model='m', messages=[], max_tokens=2).choices[0].message.content)
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
urllib.request.urlopen(os.environ['OPENAI_BASE_URL'] + '/models', context=strict)";
    let python = format!("{} -c \"$SCRIPT\"", testbed("python/bin/python"));
    assert_eq!(with_env(&world, &python).env("SCRIPT", script).ok(), " 0 1");
    assert!(
        with_env(&world, "grep -c BEGIN \"$SSL_CERT_FILE\"")
            .ok()
            .parse::<u32>()
            .unwrap()
            > 1
    );
    assert_eq!(
        world.command("curl").args(["-s", &url]).outcome().code,
        Some(60)
    );
    let (status, reply) = http::get(&url.replace("https", "http"), "/v1/models");
    assert!(
        status == 400 && reply.to_string().contains("speaks HTTPS"),
        "{reply}"
    );

    world.write("home/in.jsonl", "{\"prompt\": \"Hi\"}\n");
    world
        .llmjob("batch in.jsonl -o out.jsonl --endpoint m")
        .ok();
    wait_until("live figures", || {
        world.status()["models"][0]["counts"]["requests"] == 2
    });
    let certificate = world.read("state/endpoints/m/tls/certificate.pem");
    world.llmjob("stop").ok();
    world.serve("--tls");
    assert_eq!(
        world.read("state/endpoints/m/tls/certificate.pem"),
        certificate
    );
}

#[test]
fn the_users_own_certificate_is_served_and_its_faults_are_named_before_any_job() {
    let world = World::local();
    for name in ["a", "b"] {
        make_certificate(&world, name, "IP:127.0.0.1");
    }
    let refused = |flags: &str, code, parts: &[&str]| {
        world
            .llmjob(&format!("serve --detach {}", world.stand_in(flags)))
            .fails(code, parts)
    };
    refused(
        "--tls-cert a.pem --tls-key b.key",
        1,
        &["cannot use the certificate with the key"],
    );
    refused(
        "--tls-cert a.key --tls-key a.pem",
        1,
        &["cannot read a certificate", "holds none"],
    );
    refused("--tls-cert a.pem", 1, &["cannot read a private key"]);
    refused(
        "--tls-cert c.pem --tls-key a.key",
        1,
        &["c.pem", "No such file"],
    );
    refused("--tls-key a.key", 2, &["needs --tls-cert"]);
    assert!(world.notes("pids").is_empty());

    world.write(
        "home/a.pem",
        format!("\u{feff}{}", world.read("home/a.pem").replace('\n', "\r\n")),
    );
    world.serve("--tls-cert a.pem --tls-key a.key");
    world.kill_supervisor();
    world.llmjob("attach --detach").current_dir("/").ok();
    assert_has(&with_env(&world, ASK).ok(), &["\"id\":\"m\""]);
    world.llmjob("bench --step-time 1s --clients 1").ok();
}

#[test]
fn a_certificate_for_another_host_than_the_urls_gets_a_warning() {
    let world = World::local();
    let said_with = |flags: &str| {
        let line = format!("serve --detach {}", world.stand_in(flags));
        let said = world.llmjob(&line).outcome().stderr;
        assert_has(&said, &["https://127.0.0.1:"]);
        world.llmjob("stop").ok();
        said
    };
    let own = "--tls-cert a.pem --tls-key a.key";
    make_certificate(&world, "a", "DNS:lab.example");
    assert_has(
        &said_with(own),
        &["the certificate is not for 127.0.0.1", "--allow-host"],
    );

    make_certificate(&world, "a", "DNS:lab.example,IP:127.0.0.1");
    for flags in [own, "--tls"] {
        let said = said_with(flags);
        assert!(!said.contains("is not for"), "{said}");
    }
}
