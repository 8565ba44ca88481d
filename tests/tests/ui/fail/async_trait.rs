use idem_runtime::idempotent;

#[async_trait::async_trait]
trait Api {
    async fn pay(body: String) -> String;
}

#[async_trait::async_trait]
impl Api for () {
    #[idempotent]
    async fn pay(body: String) -> String {
        body
    }
}

fn main() {}
