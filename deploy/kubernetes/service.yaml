apiVersion: v1
kind: Service
metadata:
  name: consign
spec:
  selector:
    app.kubernetes.io/name: consign
  ports:
    - name: api
      port: 8470
      targetPort: api
