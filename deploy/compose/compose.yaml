# One gateway and one RabbitMQ node. It does not start until .env has the four secrets; see docs/deploying.md.
name: consign

services:
  consign:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    environment:
      CONSIGN__BROKERS__DEFAULT__URLS: amqp://consign:${RABBITMQ_PASSWORD:?set it in .env}@rabbitmq:5672/%2f
      CONSIGN__TOKENS__0__SECRETS: '["${APP_TOKEN:?set it in .env}"]'
      CONSIGN__TOKENS__1__SECRETS: '["${ADMIN_TOKEN:?set it in .env}"]'
      CONSIGN__TOKENS__2__SECRETS: '["${MONITOR_TOKEN:?set it in .env}"]'
    ports:
      - 127.0.0.1:8470:8470
    volumes:
      # The folder, because a mounted file goes stale when an editor replaces it.
      - ./config:/etc/consign:ro
      - journal:/var/lib/consign
    # For the order of stopping. The gateway need not wait for the broker to start.
    depends_on:
      - rabbitmq
    restart: unless-stopped
    stop_grace_period: 50s
    mem_limit: 512m
    ulimits:
      nofile: 65536
    read_only: true
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

  rabbitmq:
    image: rabbitmq:4.2-management
    # RabbitMQ finds its data by host name.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: consign
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?set it in .env}
    ports:
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    restart: unless-stopped
    stop_grace_period: 60s

volumes:
  journal:
  rabbitmq:
