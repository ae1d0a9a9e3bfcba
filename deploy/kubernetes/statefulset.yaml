apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: consign
spec:
  # It has no `replicas`, because each apply would undo `kubectl scale`.
  # By default, one pod that is draining or recovering its journal keeps the others from being replaced.
  podManagementPolicy: Parallel
  serviceName: consign
  selector:
    matchLabels:
      app.kubernetes.io/name: consign
  template:
    metadata:
      labels:
        app.kubernetes.io/name: consign
    spec:
      # A stop takes the preStop pause, shutdown_grace, 20 s, and up to 25 s more.
      terminationGracePeriodSeconds: 55
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: consign
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: consign
          image: consign
          env:
            - name: CONSIGN__BROKERS__DEFAULT__URLS
              valueFrom:
                secretKeyRef:
                  name: consign
                  key: broker-urls
          ports:
            - name: api
              containerPort: 8470
          # Requests keep coming until every node has taken the pod out of the Service.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          # The port opens once the journal is recovered, which takes longer with a backlog.
          startupProbe:
            httpGet:
              path: /healthz
              port: api
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet:
              path: /healthz
              port: api
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Without ?broker=, so that publishes reach the journal while the broker is down.
          readinessProbe:
            httpGet:
              path: /readyz
              port: api
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop:
                - ALL
          volumeMounts:
            - name: journal
              mountPath: /var/lib/consign
            - name: config
              mountPath: /etc/consign
              readOnly: true
            - name: tokens
              mountPath: /run/secrets/consign
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: consign
        - name: tokens
          secret:
            secretName: consign
            defaultMode: 0440
            items:
              - { key: cluster-secret, path: cluster-secret }
              - { key: app-token, path: app-token }
              - { key: admin-token, path: admin-token }
              - { key: monitor-token, path: monitor-token }
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes:
          - ReadWriteOnce
        resources:
          requests:
            storage: 20Gi
