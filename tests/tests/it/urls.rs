//! Store URLs that cannot work.

use idem_runtime::{Idempotency, SetupError};
use idem_tests::process::free_port;

#[tokio::test]
async fn a_bad_url_names_its_fault_and_never_its_password() {
    let closed = format!("127.0.0.1:{}", free_port());
    for (url, fault) in [
        ("", "start it with"),
        ("HOST", "start it with"),
        ("hunter2://HOST", "start it with"),
        ("memory://hunter2", "no address"),
        ("memory://?budget=lots", "`budget` must be a size"),
        ("memory://?budget=1&budget=2", "give `budget` once"),
        ("memory://?hunter2", "this store has budget"),
        ("redis://", "host[:port]"),
        ("redis://:hunter2@127.0.0.1:port", "host[:port]"),
        ("redis://:hunter2@HOST/db", "host[:port]"),
        ("redis://:a/hunter2@HOST", "percent-encode"),
        ("redis://:a#hunter2@HOST", "%23"),
        ("redis://HOST?hunter2@HOST", "%3F"),
        ("redis://:hunter2@HOST,HOST", "redis+cluster://"),
        ("redis://:hunter2@HOST?replicas=-1", "whole number"),
        ("redis://:hunter2@HOST?eviction=yes", "`refuse` or `accept`"),
        ("redis://:hunter2@HOST?persistence=no", "`required` or `optional`"),
        ("redis://HOST?word=hunter2@HOST", "unknown setting;"),
        ("redis+sentinel://:hunter2@HOST", "name the primary"),
        ("redis://:hunter2@HOST", "check its address"),
        ("postgres://u:hunter2@HOST/db", "check its address"),
        ("mysql://u:hunter2@HOST/db", "check its address"),
        ("postgres://u:1/hunter2@HOST/db", "percent-encode"),
        ("postgres://HOST?hunter2@HOST/db", "%3F"),
        ("mysql://u:hunter2@HOST/db?connections=0", "above zero"),
        ("postgres://HOST/db?sslpassword=hunter2", "unknown setting `sslpassword`"),
        ("sqlite://:memory:", "name a file"),
        ("sqlite:///no/such/folder/idem.db", "unable to open"),
        ("redis+cluster://:hunter2@HOST,HOST", "check its address"),
        ("redis+sentinel://:hunter2@HOST/shop?sentinel_password=hunter2", "check its address"),
    ] {
        let error: SetupError =
            Idempotency::connect(&url.replace("HOST", &closed)).await.unwrap_err();
        let printed = format!("{error} {error:?}");
        assert!(printed.contains(fault) && !printed.contains("hunter2"), "{url}: {printed}");
    }
}

#[tokio::test]
async fn a_url_from_a_file_or_a_shell_opens() {
    for url in ["memory://", " MEMORY:///\r\n", "memory://?budget=512%20MiB&"] {
        assert!(Idempotency::connect(url).await.is_ok(), "{url}");
    }
}
