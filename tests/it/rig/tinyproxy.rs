//! A real egress proxy, which wants a login.

use tempfile::NamedTempFile;

use super::{Command, Process, free_port};

pub const PROXY_PASSWORD: &str = "proxy-password-0123";

pub struct Tinyproxy {
    /// With the login.
    pub url: String,
    pub process: Process,
    _config: NamedTempFile,
}

impl Tinyproxy {
    pub async fn start() -> Self {
        Self::on(free_port()).await
    }

    pub fn url(port: u16) -> String {
        format!("http://ana:{PROXY_PASSWORD}@127.0.0.1:{port}")
    }

    pub async fn on(port: u16) -> Self {
        let config = NamedTempFile::new().unwrap();
        let settings =
            format!("Port {port}\nListen 127.0.0.1\nTimeout 600\nLogLevel Info\nBasicAuth ana {PROXY_PASSWORD}\n");
        std::fs::write(&config, settings).unwrap();
        let process = Command::new("tinyproxy").args(["-d", "-c"]).args([config.path()]).spawn();
        process.until_logged("Accepting connections").await;
        Self { url: Self::url(port), process, _config: config }
    }
}
